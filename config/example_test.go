package config_test

import (
	"fmt"

	"github.com/sendling/sendling/config"
)

func Example() {
	bootstrap, err := config.Read(config.Source{YAML: `
static_resources:
  clusters:
  - name: billing
    connect_timeout: 2s
`})
	if err == nil {
		err = bootstrap.Err()
	}
	if err != nil {
		panic(err)
	}
	fmt.Println(bootstrap.Proto().GetStaticResources().GetClusters()[0].GetConnectTimeout().AsDuration())
	fmt.Println(bootstrap.Locate("static_resources.clusters[0].connect_timeout"))
	// Output:
	// 2s
	// --config-yaml:5: cluster "billing": connect_timeout
}
