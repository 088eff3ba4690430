package tcpproxy

import (
	"io"
	"testing"

	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/socket"
)

func TestTunnelingRefusals(t *testing.T) {
	for text, want := range map[string]string{
		`hostname: "http://a:1"`:                                       "is not a host",
		`hostname: "a:1" post_path: "/x"`:                              "a CONNECT has no path",
		`hostname: "a:1" use_post: true post_path: "/x y"`:             "not a path",
		`hostname: "a:1" headers_to_add { header { key: ":method" } }`: "cannot be added",
	} {
		resource := compiletest.NewResource(t)
		compileTunneling(resource.Scope(), compiletest.Parse(t, &tcpproxyv3.TcpProxy_TunnelingConfig{}, text))
		compiletest.WantProblem(t, resource, want)
	}
}

func TestNoTunnelWithoutAWholeHostname(t *testing.T) {
	r := newRig(t)
	r.addCluster("up", "", listen(t).Addr())
	r.start(`cluster: "up" tunneling_config { hostname: "%REQUESTED_SERVER_NAME%.internal:443" }`)
	r.connect(nil)
	r.wantLog("NR 0 0 -")
}

func TestClientResetEndsTheWaitForATunnel(t *testing.T) {
	r, silent := newRig(t), listen(t)
	r.addCluster("up", "", silent.Addr())
	r.start(`cluster: "up" tunneling_config { hostname: "db.test:1" }`)
	client := r.connect(nil)
	upstream, err := silent.Accept()
	check(t, err)
	defer upstream.Close()
	socket.Reset(client)
	_, _ = io.Copy(io.Discard, upstream) // It ends when the request is given up.
	r.wantLog("- 0 0 up")
}
