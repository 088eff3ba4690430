package cluster

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/tunnel"
)

// echoPeer is an HBONE peer whose tunnels echo.
type echoPeer struct {
	// config is that of a cluster behind it.
	config string
	open   atomic.Int64
}

// startEchoPeer also defines the cluster's secrets, which last as long as the test.
func startEchoPeer(r *rig, fields string, admit func(*http.Request) bool) *echoPeer {
	const identity = "spiffe://example.test/peer"
	ca, err := devca.New("mesh")
	check(r.t, err)
	leaf, err := ca.Issue(devca.Subject{CommonName: "peer", URIs: []string{identity}})
	check(r.t, err)
	secrets := compiletest.NewResource(r.t)
	for _, text := range []string{
		fmt.Sprintf(`name: "own" tls_certificate { certificate_chain { inline_string: %q } private_key { inline_string: %q } }`, leaf.CertPEM, leaf.KeyPEM),
		fmt.Sprintf(`name: "ca" validation_context { trusted_ca { inline_string: %q } }`, ca.PEM()),
	} {
		r.ctx.Secrets.Define(secrets.Scope(), compiletest.Parse(r.t, new(tlsv3.Secret), text))
	}

	p, server := new(echoPeer), newServer(r.t)
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !admit(req) {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		for buf := make([]byte, 1); ; {
			w.(http.Flusher).Flush()
			if _, err := io.ReadFull(req.Body, buf); err != nil {
				return
			}
			_, _ = w.Write(buf)
		}
	})
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		p.open.Add(map[http.ConnState]int64{http.StateNew: 1, http.StateClosed: -1}[state])
	}
	server.EnableHTTP2, server.TLS = true, &tls.Config{Certificates: []tls.Certificate{leaf.TLS}}
	server.StartTLS()
	p.config = endpointAt(socketAddress("127.0.0.1", 1)) + withHBONE(fmt.Sprintf(
		`certificate { name: "own" } ca_bundle { name: "ca" } peer_identities: %q peer_address: %q %s`, identity, server.Listener.Addr(), fields))
	return p
}

func wantEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	_, err := conn.Write([]byte{1})
	check(t, err)
	_, err = io.ReadFull(conn, make([]byte, 1))
	check(t, err)
}

func TestATunnelOutlivesItsCluster(t *testing.T) {
	r := newDiscoveryRig(t)
	peer := startEchoPeer(r, `authority: "db.example.test:5432"`, func(req *http.Request) bool { return req.Host == "db.example.test:5432" })
	r.push(peer.config)
	conn, err := r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
	check(t, err)
	r.push(peer.config + tcpChecks("seconds: 60"))
	r.wantStats(map[string]int{"membership_healthy": 1, "hbone.connections": 2})
	wantEcho(t, conn)
	conn.Close()
	r.eventually("only the new version's connection is open", func() bool { return peer.open.Load() == 1 })
}

func TestATunnelPoolGoesOnceNothingUsesIt(t *testing.T) {
	var pools tunnelPools
	kept, _ := pools.join(tunnel.Options{})
	for timeout := range 5 {
		runtime.GC()
		pools.join(tunnel.Options{DialTimeout: time.Duration(timeout + 1)})
	}
	if got := len(pools.byOptions); got != 2 {
		t.Errorf("%d pools are held, want the one in use and the latest", got)
	}
	pools.close()
	if _, err := kept.Open(t.Context(), tunnel.Request{Authority: "db.example.test:5432"}); !errors.Is(err, tunnel.ErrClosed) {
		t.Errorf("the pool in use was not closed with the rest: %v", err)
	}
}

// countingSupply gives the token "1", and the next number each time that one is refused.
type countingSupply struct {
	refusals atomic.Int64
	changed  func()
}

func (*countingSupply) Field() string { return "generic_secret" }

func (s *countingSupply) Watch(changed func()) (stop func()) {
	s.changed = changed
	return func() {}
}

func (s *countingSupply) Secret() (*tlsv3.Secret, time.Time, error) {
	text := &corev3.DataSource{Specifier: &corev3.DataSource_InlineString{InlineString: fmt.Sprint(s.refusals.Load() + 1)}}
	return &tlsv3.Secret{Type: &tlsv3.Secret_GenericSecret{GenericSecret: &tlsv3.GenericSecret{Secret: text}}}, time.Time{}, nil
}

func (s *countingSupply) Refresh(string) <-chan struct{} {
	s.refusals.Add(1)
	s.changed()
	done := make(chan struct{})
	close(done)
	return done
}

func TestARefusedTokenIsReplacedOncePerTunnel(t *testing.T) {
	r := newRig(t)
	r.ctx.Secrets.Offer(r.ctx.Scope, "token", new(countingSupply), false)
	peer := startEchoPeer(r, `bearer_token { name: "token" }`, func(req *http.Request) bool { return req.Header.Get("Authorization") == "Bearer 3" })
	r.compile(peer.config).start()
	_, err := r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
	if failure, ok := errors.AsType[*message.UpstreamError](err); !ok || failure.Transport != "HBONE error: the peer answered 401" {
		t.Fatalf("error = %v, want a refusal of the second token", err)
	}
	conn, err := r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
	check(t, err)
	defer conn.Close()
	wantEcho(t, conn)
}

func TestTheHBONEPoolIsTuned(t *testing.T) {
	r := newRig(t)
	peer := startEchoPeer(r, `pool { max_tunnels_per_connection: 1 idle_timeout { seconds: 1 } }`, func(*http.Request) bool { return true })
	r.compile(peer.config).start()
	var tunnels [2]net.Conn
	for i := range tunnels {
		var err error
		tunnels[i], err = r.cluster.Dial(t.Context(), new(message.Info), extension.Selection{})
		check(t, err)
		defer tunnels[i].Close()
	}
	r.eventually("each tunnel has a connection", func() bool { return peer.open.Load() == 2 })
	tunnels[0].Close()
	r.eventually("the idle one is closed", func() bool { return peer.open.Load() == 1 })
	wantEcho(t, tunnels[1])
}
