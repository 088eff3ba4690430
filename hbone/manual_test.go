package hbone_test

import (
	"context"
	"fmt"
	"net/http"

	"github.com/sendling/sendling/hbone"
)

// docs/reference/hbone-go.md shows these examples. They are compiled and not run, as they name real hosts and ports.

var currentCertificate, currentRoots, currentToken = certificateOf(cart), meshRoots, constant("token")

// A client that reaches every target through one gateway.
func ExampleDialer() {
	dialer := &hbone.Dialer{
		Via: "gateway.example.org:15008",
		Trust: hbone.Trust{
			Certificate: currentCertificate, // func(context.Context) (*tls.Certificate, error)
			Roots:       currentRoots,       // func(context.Context) (*x509.CertPool, error)
			Peers:       []string{"spiffe://example.org/ns/shop/sa/orders"},
		},
		Token: currentToken, // optional: func(context.Context) (string, error)
	}
	defer dialer.Close()
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}

	if resp, err := client.Get("http://orders.shop:8080/"); err == nil {
		defer resp.Body.Close()
		fmt.Println(resp.Status)
	}
}

// A listener on the mesh's port.
func ExampleListenConfig() {
	listener, err := hbone.Listen("tcp", ":15008", hbone.ListenConfig{
		Trust: hbone.Trust{Certificate: currentCertificate, Roots: currentRoots, Peers: []string{"spiffe://example.org/ns/shop/*"}},
		Authorize: func(_ context.Context, req *hbone.Request) error {
			if req.Target != "orders.shop:8080" {
				return &hbone.RefusedError{Status: 403}
			}
			return nil
		},
	})
	if err != nil {
		panic(err)
	}
	defer listener.Close()
}
