package hbone_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/sendling/sendling/hbone"
)

// An HTTP client and server that talk through tunnels.
func Example() {
	const cart, orders = "spiffe://cluster.local/ns/shop/sa/cart", "spiffe://cluster.local/ns/shop/sa/orders"

	listener, err := hbone.Listen("tcp", "127.0.0.1:0", hbone.ListenConfig{
		Trust: hbone.Trust{Certificate: certificateOf(orders), Roots: meshRoots, Peers: []string{cart}},
	})
	if err != nil {
		panic(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "no orders yet")
	})}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()

	dialer := &hbone.Dialer{
		Via:   listener.Addr().String(),
		Trust: hbone.Trust{Certificate: certificateOf(cart), Roots: meshRoots, Peers: []string{orders}},
	}
	defer dialer.Close()
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}}

	resp, err := client.Get("http://orders.shop:8080/")
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(resp.Status, string(body))
	// Output: 200 OK no orders yet
}

// A listener that serves one target, and tells who is calling.
func ExampleListen() {
	listener, err := hbone.Listen("tcp", "127.0.0.1:0", hbone.ListenConfig{
		Trust: hbone.Trust{Certificate: certificateOf(orders), Roots: meshRoots, Peers: []string{"spiffe://cluster.local/*"}},
		Authorize: func(_ context.Context, req *hbone.Request) error {
			if req.Target != "orders.shop:8080" {
				return &hbone.RefusedError{Status: http.StatusForbidden}
			}
			return nil
		},
	})
	if err != nil {
		panic(err)
	}
	defer listener.Close()

	dialer := &hbone.Dialer{
		Via:   listener.Addr().String(),
		Trust: hbone.Trust{Certificate: certificateOf(cart), Roots: meshRoots, Peers: []string{orders}},
	}
	defer dialer.Close()
	for _, target := range []string{"orders.shop:22", "orders.shop:8080"} {
		_, err := dialer.DialContext(context.Background(), "tcp", target)
		if refusal, ok := errors.AsType[*hbone.RefusedError](err); ok {
			fmt.Println(target, "is refused with", refusal.Status)
		} else if err != nil {
			panic(err)
		}
	}

	conn, err := listener.Accept()
	if err != nil {
		panic(err)
	}
	defer conn.Close()
	tunnel := conn.(*hbone.Conn)
	fmt.Println(tunnel.PeerIdentity(), "asks for", tunnel.Target())
	// Output:
	// orders.shop:22 is refused with 403
	// spiffe://cluster.local/ns/shop/sa/cart asks for orders.shop:8080
}
