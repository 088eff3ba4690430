package sds_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"github.com/sendling/sendling/sds"
)

// A server that hands one token to the processes of its own user.
func Example() {
	folder, err := os.MkdirTemp("", "sds")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(folder)
	path := filepath.Join(folder, "sds.yaml")
	file := fmt.Sprintf(`
listen: unix://%[1]s/sds.sock
http:
- listen: unix://%[1]s/http.sock
secrets:
  billing: {env: BILLING_TOKEN}
grants:
- {to: {uid: %[2]d}, secrets: [billing]}
`, folder, os.Geteuid())
	if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
		panic(err)
	}

	server, err := sds.Start(path, sds.Options{
		LookupEnv: func(name string) (string, bool) { return "my-token", name == "BILLING_TOKEN" },
	})
	if err != nil {
		panic(err)
	}
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", server.HTTPAddrs()[0].String())
	}}}
	req, _ := http.NewRequest(http.MethodGet, "http://sds/v1/raw/billing", nil)
	req.Header.Set("Metadata-Flavor", "Sendling")
	resp, err := client.Do(req)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(string(body))
	// Output: my-token
}
