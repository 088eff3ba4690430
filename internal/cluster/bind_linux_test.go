package cluster

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// The time to live stands in for SO_MARK, which needs a privilege.
func timeToLive(value int) string {
	return fmt.Sprintf("socket_options { level: %d name: %d int_value: %d }", syscall.IPPROTO_IP, syscall.IP_TTL, value)
}

func TestSocketOptions(t *testing.T) {
	for own, want := range map[string]int{
		"": 41,
		`upstream_bind_config { source_address { address: "127.0.0.1" } }`: 41,
		"upstream_bind_config {" + timeToLive(42) + "}":                    42,
	} {
		r := newRig(t)
		r.manager.Configure(r.ctx.Scope, compiletest.Parse(t, &bootstrapv3.ClusterManager{}, "upstream_bind_config {"+timeToLive(41)+"}"))
		conn, err := r.compile(own+at(startServer(t))).start().cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
		check(t, err)
		defer conn.Close()
		raw, err := conn.(interface{ NetConn() net.Conn }).NetConn().(syscall.Conn).SyscallConn()
		check(t, err)
		check(t, raw.Control(func(fd uintptr) {
			if got, err := syscall.GetsockoptInt(int(fd), syscall.IPPROTO_IP, syscall.IP_TTL); got != want {
				t.Errorf("with %q the option is %d (%v), want %d", own, got, err, want)
			}
		}))
	}
}

func TestARefusedSocketOptionFailsTheConnection(t *testing.T) {
	r := start(t, "upstream_bind_config {"+timeToLive(1000)+"}"+at(startServer(t)))
	_, err := r.send(r.request("/"))
	if failure, ok := errors.AsType[*message.UpstreamError](err); !ok || !strings.HasPrefix(failure.Transport, "setsockopt error: ") {
		t.Errorf("error = %v, want that of setsockopt", err)
	}
}
