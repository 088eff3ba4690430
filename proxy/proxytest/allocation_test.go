//go:build !race

package proxytest_test

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/proxy/proxytest"
)

const (
	// allowedAllocations is for a request. The count is the whole process's, so the client and the upstream make none.
	allowedAllocations = 2
	streamsAtOnce      = 16
	replyEnd           = '!'
)

const injectingBootstrap = `
static_resources:
  secrets: [{name: token, generic_secret: {secret: {inline_string: Bearer abc}}}]
  listeners:
  - name: in
    address: {socket_address: {address: 127.0.0.1, port_value: 0}}
    filter_chains:
    - transport_socket: %s
      filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: in
          route_config: {virtual_hosts: [{name: all, domains: ["*"], routes: [{match: {prefix: /}, route: {cluster: out}}]}]}
          http_filters:
          - name: token
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.credential_injector.v3.CredentialInjector
              credential:
                name: generic
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.http.injected_credentials.generic.v3.Generic
                  credential: {name: token}
          - name: router
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
  clusters:
  - name: out
    load_assignment:
      cluster_name: out
      endpoints: [lb_endpoints: [endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: %d}}}]]
`

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// dialInjector returns a connection to a proxy whose upstream answers only requests with the token and an id.
func dialInjector(t *testing.T, transportSocket string) net.Conn {
	upstream, err := net.Listen("tcp", "127.0.0.1:0")
	succeed(t, err)
	t.Cleanup(func() { upstream.Close() })
	reply := []byte("HTTP/1.1 200 OK\r\nserver: test\r\ncontent-length: 1024\r\n\r\n" + strings.Repeat("x", 1023) + string(replyEnd))
	go func() {
		for conn, err := upstream.Accept(); err == nil; conn, err = upstream.Accept() {
			go func() {
				defer conn.Close()
				for request := make([]byte, 4<<10); ; {
					n, _ := conn.Read(request)
					if !bytes.Contains(request[:n], []byte("Bearer abc")) || !bytes.Contains(request[:n], []byte("x-request-id")) {
						return
					}
					_, _ = conn.Write(reply)
				}
			}()
		}
	}()
	p := proxytest.Start(t, fmt.Sprintf(injectingBootstrap, transportSocket, upstream.Addr().(*net.TCPAddr).Port))
	p.WaitReady()
	conn, err := net.Dial("tcp", p.Addr("in"))
	succeed(t, err)
	t.Cleanup(func() {
		conn.Close()
		if good, all := p.Stat("cluster.out.upstream_rq_200"), p.Stat("http.in.downstream_rq_total"); good != all {
			t.Errorf("%d of %d requests succeeded", good, all)
		}
	})
	return conn
}

// checkAllocations counts many requests at a time, since AllocsPerRun rounds down.
func checkAllocations(t *testing.T, requests int, send func()) {
	const runs = 100
	each := testing.AllocsPerRun(5, func() {
		for range runs {
			send()
		}
	}) / float64(runs*requests)
	if t.Logf("%.2f allocations a request", each); each > allowedAllocations {
		t.Errorf("that is more than %d", allowedAllocations)
	}
}

func TestAllocationsOfAnHTTP1Request(t *testing.T) {
	conn := dialInjector(t, "null")
	request, replies := []byte("GET /some/path HTTP/1.1\r\nHost: api.test\r\nAccept: */*\r\n\r\n"), bufio.NewReader(conn)
	checkAllocations(t, 1, func() {
		_, _ = conn.Write(request)
		if _, err := replies.ReadSlice(replyEnd); err != nil {
			t.Fatal(err)
		}
	})
}

func TestAllocationsOfAnHTTP2RequestOverTLS(t *testing.T) {
	ca, err := devca.New("test")
	succeed(t, err)
	leaf, err := ca.Issue(devca.Subject{CommonName: "test"})
	succeed(t, err)
	conn := tls.Client(dialInjector(t, fmt.Sprintf(`{name: tls, typed_config: {
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext,
        common_tls_context: {tls_certificates: [{certificate_chain: {inline_string: %q}, private_key: {inline_string: %q}}]}}}`,
		leaf.CertPEM, leaf.KeyPEM)), &tls.Config{InsecureSkipVerify: true})

	out := bytes.NewBufferString(http2.ClientPreface)
	framer := http2.NewFramer(out, nil)
	succeed(t, framer.WriteSettings())
	succeed(t, framer.WriteWindowUpdate(0, 1<<30))
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	// As most clients do, it keeps the path out of the table.
	fields := []hpack.HeaderField{
		{Name: ":method", Value: "GET"}, {Name: ":scheme", Value: "https"}, {Name: ":authority", Value: "api.test"},
		{Name: ":path", Value: "/some/path", Sensitive: true}, {Name: "accept", Value: "*/*"},
	}
	id, frame := uint32(1), make([]byte, 16<<10)
	checkAllocations(t, streamsAtOnce, func() {
		for range streamsAtOnce {
			block.Reset()
			for _, field := range fields {
				_ = encoder.WriteField(field)
			}
			_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndStream: true, EndHeaders: true})
			id += 2
		}
		_, _ = out.WriteTo(conn)
		for ended := 0; ended < streamsAtOnce; {
			if _, err := io.ReadFull(conn, frame[:9]); err != nil {
				t.Fatal(err)
			}
			if http2.FrameType(frame[3]) == http2.FrameData && http2.Flags(frame[4]).Has(http2.FlagDataEndStream) {
				ended++
			}
			_, _ = io.ReadFull(conn, frame[:binary.BigEndian.Uint32(frame)>>8])
		}
	})
}
