package proxytest_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"

	"github.com/sendling/sendling/proxy/proxytest"
)

// docs/testing.md shows this test.
func TestMyControlPlane(t *testing.T) {
	t.Parallel()
	plane := startMyControlPlane(t)
	p := proxytest.Start(t, plane.BootstrapYAML())

	plane.Push("1")
	if err := p.WaitForVersion(resource.ListenerType, "1"); err != nil {
		t.Fatal(err) // the NACK
	}
	resp, err := http.Get(p.URL("ingress") + "/hello")
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		t.Error(resp.Status)
	}
}

// myControlPlane stands for the reader's own.
type myControlPlane struct {
	*controlPlane
	t *testing.T
}

func startMyControlPlane(t *testing.T) myControlPlane { return myControlPlane{startControlPlane(t), t} }

func (c myControlPlane) BootstrapYAML() string { return c.bootstrap("GRPC") }

func (c myControlPlane) Push(version string) {
	c.set(c.t, version, strings.Replace(listenerResource(saying("hello")), "name: in,", "name: ingress,", 1), clusterResource("unused", 1))
}
