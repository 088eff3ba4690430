package e2e

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

func TestHTTP3QuietUpstreamConnections(t *testing.T) {
	t.Parallel()
	var latest atomic.Pointer[quic.Conn]
	socket := must(net.ListenPacket("udp", "127.0.0.1:0"))(t)
	// The shorter of the two sides' idle timeouts counts, so the server's must outlast the test.
	server := &http3.Server{
		Handler:    http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}),
		TLSConfig:  serverTLS(quicIdentity().leaf, nil),
		QUICConfig: &quic.Config{HandshakeIdleTimeout: patience, MaxIdleTimeout: time.Hour},
		ConnContext: func(ctx context.Context, conn *quic.Conn) context.Context {
			latest.Store(conn)
			return ctx
		},
	}
	go func() { _ = server.Serve(socket) }()
	t.Cleanup(func() {
		_ = server.Close()
		_ = socket.Close()
	})
	with := func(name, options string) cluster {
		return cluster{name: name, endpoints: []string{socket.LocalAddr().String()}, protocol: h3,
			protocolOptions: "quic_protocol_options: " + mapping(options), fields: "connect_timeout: 60s"}
	}
	p := startProxy(t, gateway(listener{routes: []string{balancingRoute("pinging"), balancingRoute("silent")}},
		with("pinging", "connection_keepalive: {max_interval: 0.02s}"),
		with("silent", "idle_network_timeout: 1s, connection_keepalive: {max_interval: 0s}")))
	c := p.client(h1)

	c.get("/pinging").want(t, 200, "")
	pinged := latest.Load()
	before := pinged.ConnectionStats().PacketsReceived
	// A busy machine may let so short a timeout pass during the request.
	eventually(t, "a request is served", func() bool { return c.get("/silent").status == 200 })
	p.waitStat("cluster.silent.upstream_cx_active", 0)

	// At the default interval, these would take ten minutes.
	eventually(t, "pings arrive", func() bool { return pinged.ConnectionStats().PacketsReceived > before+40 })
	wantEqual(t, "connections that were kept", p.stat("cluster.pinging.upstream_cx_active"), 1)
}
