package cluster

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

const originalDstType = " type: ORIGINAL_DST lb_policy: CLUSTER_PROVIDED "

func (r *rig) redirectedTo(address net.Addr, path string) *message.Request {
	req := r.request(path)
	req.Info.Conn = &message.Conn{Local: address}
	return req
}

func TestSourcesOfTheOriginalDestination(t *testing.T) {
	r := start(t, originalDstType+`original_dst_lb_config { use_http_header: true metadata_key { key: "ns" path { key: "to" } } }`)
	req := r.redirectedTo(nil, "/local")
	if _, err := r.send(req); !errors.Is(err, message.ErrNoHealthyUpstream) {
		t.Fatalf("a connection that was not redirected gets %v", err)
	}
	// Each takes precedence over those before it.
	for i, name := range []func(net.Addr){
		func(a net.Addr) { req.Info.Conn.Local = a },
		func(a net.Addr) { req.Header.Set(originalDstHeader, a.String()) },
		func(a net.Addr) {
			req.Info.Conn.Metadata = metadata{"ns": {Fields: map[string]*structpb.Value{"to": structpb.NewStringValue(a.String())}}}
		},
		func(a net.Addr) { req.Info.SetMetadata("ns", "to", structpb.NewStringValue(a.String())) },
		func(a net.Addr) { req.Info.Conn.State = message.State{{Key: originalDstState, Value: a.String()}} },
	} {
		want := startServer(t)
		name(want)
		conn, err := r.cluster.DialFor(req, extension.Selection{})
		check(t, err)
		conn.Close()
		if got, err := r.send(req.Fork()); got != want.String() || conn.RemoteAddr().String() != got {
			t.Errorf("source %d: a request reached %q (%v) and a connection %v, want %v", i, got, err, conn.RemoteAddr(), want)
		}
	}
}

func TestTheHeaderNamesADestinationOnlyIfAllowedAndValid(t *testing.T) {
	meant, other := startServer(t), startServer(t)
	for _, tt := range []struct {
		config, header string
		invalid        int
	}{
		{"", other.String(), 0},
		{`use_http_header: true http_header_name: "x-to"`, other.String(), 0},
		{"use_http_header: true", "localhost:80", 1},
	} {
		r := start(t, originalDstType+"original_dst_lb_config {"+tt.config+"}")
		req := r.redirectedTo(meant, "/local")
		req.Header.Set(originalDstHeader, tt.header)
		if got, err := r.send(req); got != meant.String() {
			t.Errorf("with {%s}, reached %q (%v), want %v", tt.config, got, err, meant)
		}
		r.wantStats(map[string]int{"original_dst_host_invalid": tt.invalid})
	}
}

func TestTheAuthorityCanNameTheDestination(t *testing.T) {
	r, want := start(t, originalDstType+`original_dst_lb_config { use_http_header: true http_header_name: ":authority" }`), startServer(t)
	conn, err := r.cluster.DialFor(message.NewRequest(t.Context(), "CONNECT", want.String(), ""), extension.Selection{})
	check(t, err)
	defer conn.Close()
	if got := conn.RemoteAddr().String(); got != want.String() {
		t.Errorf("reached %s, want %v", got, want)
	}
}

func TestAListenerThatInjectsIsWarnedOfOriginalDestinations(t *testing.T) {
	r, listener := start(t, originalDstType), compiletest.NewResource(t)
	listener.Scope().MarkCredential()
	r.manager.Require(listener.Scope(), "up")
	if notes := listener.Notes(); len(notes) != 1 || !strings.Contains(notes[0].Text, "whichever address its client asks for") {
		t.Errorf("notes = %v", notes)
	}
}

func TestDestinationsAreForgottenOnceUnused(t *testing.T) {
	address := startServer(t).(*net.TCPAddr)
	r := start(t, originalDstType+fmt.Sprintf("cleanup_interval { nanos: 1000000 } original_dst_lb_config { upstream_port_override { value: %d } }", address.Port))
	conn, err := r.cluster.Dial(t.Context(), r.redirectedTo(&net.TCPAddr{IP: address.IP, Port: 1}, "/").Info, extension.Selection{})
	check(t, err)
	for range 3 {
		r.cluster.onDemand.(*originalDst).sweep()
	}
	r.wantStats(map[string]int{"membership_total": 1})
	conn.Close()
	r.eventually("the destination is forgotten", func() bool { return r.stat("membership_total") == 0 })
}

func TestAFullTableDropsIdleDestinationsOnly(t *testing.T) {
	r := start(t, originalDstType)
	r.cluster.onDemand.(*originalDst).limit = 2
	dial := func() (net.Conn, error) {
		return r.cluster.DialFor(r.redirectedTo(startServer(t), "/"), extension.Selection{})
	}
	_, err := r.send(r.redirectedTo(startServer(t), "/"))
	check(t, err)
	for range 2 {
		conn, err := dial()
		check(t, err)
		defer socket.Reset(conn)
	}
	r.eventually("the idle connection is closed", func() bool { return r.stat("upstream_cx_active") == 2 })
	_, err = dial()
	if failure, ok := errors.AsType[*message.UpstreamError](err); !ok || failure.Reason != message.Overflow {
		t.Errorf("error = %v, want an overflow", err)
	}
	r.wantStats(map[string]int{"membership_total": 2, "upstream_cx_overflow": 1})
}
