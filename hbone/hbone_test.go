package hbone_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/sendling/sendling/hbone"
	"github.com/sendling/sendling/internal/devca"
)

func TestTrust(t *testing.T) {
	foreign := func(own string, peers ...string) hbone.Trust {
		return hbone.Trust{Certificate: constant(issue(must(devca.New("other")), own)), Roots: meshRoots, Peers: peers}
	}
	anyPeer := func(own string) hbone.Trust {
		return hbone.Trust{Certificate: certificateOf(own), Roots: meshRoots, AnyPeer: true}
	}
	noRoots, both := trust(cart, orders), trust(cart, orders)
	noRoots.Roots, both.AnyPeer = constant[*x509.CertPool](nil), true
	for name, tt := range map[string]struct {
		client, server hbone.Trust
		failure        string
	}{
		"pinned":                    {trust(cart, orders), trust(orders, cart), ""},
		"by prefix":                 {trust(cart, "spiffe://cluster.local/*"), trust(orders, "spiffe://cluster.local/ns/shop/*"), ""},
		"waived":                    {anyPeer(cart), anyPeer(orders), ""},
		"client of another CA":      {foreign(cart, orders), anyPeer(orders), "bad certificate"},
		"server of another CA":      {anyPeer(cart), foreign(orders, cart), "unknown authority"},
		"server of wrong identity":  {trust(cart, orders), trust(orders+"2", cart), `identity ["` + orders + `2"] is not among`},
		"client of wrong identity":  {trust(cart, orders), trust(orders, "spiffe://cluster.local/ns/sho/*"), "bad certificate"},
		"no pin":                    {trust(cart), anyPeer(orders), "Trust.Peers, or set Trust.AnyPeer"},
		"pin and waiver":            {both, anyPeer(orders), "set only one"},
		"pin that is no URI":        {trust(cart, "orders"), anyPeer(orders), "must be a URI"},
		"wildcard within a segment": {trust(cart, "spiffe://cluster*"), anyPeer(orders), "must be a URI"},
		"no roots":                  {noRoots, anyPeer(orders), "Trust.Roots"},
	} {
		t.Run(name, func(t *testing.T) {
			var asker atomic.Value
			l := listenAndEcho(t, hbone.ListenConfig{Trust: tt.server, Authorize: func(_ context.Context, req *hbone.Request) error {
				asker.Store(req.PeerIdentity)
				return nil
			}})
			d := dialer(t, l.Addr(), tt.client)
			if tt.failure != "" {
				_ = wantDialError(t, d, tt.failure)
				equal(t, "request from", asker.Load(), nil)
				return
			}
			conn := dial(t, d)
			wantEcho(t, conn)
			equal(t, "identities", asker.Load().(string)+conn.PeerIdentity(), cart+orders)
		})
	}
	_, err := hbone.Listen("tcp", "127.0.0.1:0", hbone.ListenConfig{Trust: trust(orders)})
	equal(t, "Listen fails without a pin", err != nil, true)
}

func TestTokenRotates(t *testing.T) {
	var valid, sent atomic.Value
	l := listenAndEcho(t, hbone.ListenConfig{Trust: trust(orders, cart), Authorize: func(_ context.Context, req *hbone.Request) error {
		if req.Header.Get("Authorization") != "Bearer "+valid.Load().(string) {
			return errors.New("wrong token")
		}
		return nil
	}})
	d := dialer(t, l.Addr(), trust(cart, orders))
	d.Token = func(context.Context) (string, error) { return sent.Load().(string), nil }
	valid.Store("first")
	sent.Store("first")
	old := dial(t, d)
	valid.Store("second")
	refusal, ok := errors.AsType[*hbone.RefusedError](wantDialError(t, d, "refused"))
	equal(t, "refused with 401", ok && refusal.Status == 401, true)
	sent.Store("")
	_ = wantDialError(t, d, "token is empty")
	sent.Store("second")
	fresh := dial(t, d)
	wantEcho(t, old)
	wantEcho(t, fresh)
	equal(t, "connection", fresh.LocalAddr().String(), old.LocalAddr().String())
}

func TestCertificatesRotate(t *testing.T) {
	var certificate atomic.Pointer[tls.Certificate]
	var roots atomic.Pointer[x509.CertPool]
	certificate.Store(issue(meshCA, cart))
	roots.Store(meshCA.Pool())
	l := listen(t, hbone.ListenConfig{Trust: trust(orders, "spiffe://cluster.local/*")})
	d := dialer(t, l.Addr(), hbone.Trust{
		Certificate: func(context.Context) (*tls.Certificate, error) { return certificate.Load(), nil },
		Roots:       func(context.Context) (*x509.CertPool, error) { return roots.Load(), nil },
		Peers:       []string{orders},
	})
	old, oldFar := dial(t, d), must(l.Accept()).(*hbone.Conn)
	certificate.Store(issue(meshCA, cart+"2"))
	dial(t, d)
	equal(t, "identities", oldFar.PeerIdentity()+must(l.Accept()).(*hbone.Conn).PeerIdentity(), cart+cart+"2")
	roots.Store(must(devca.New("other")).Pool())
	_ = wantDialError(t, d, "unknown authority")
	must(io.WriteString(old, "still here"))
	wantErr(t, old.Close(), nil)
	wantRest(t, oldFar, "still here")
}

func TestShutdown(t *testing.T) {
	start := func(t *testing.T) (l *hbone.Listener, near, far net.Conn) {
		l = listen(t, hbone.ListenConfig{Trust: trust(orders, cart)})
		d := dialer(t, l.Addr(), trust(cart, orders))
		near, far = dial(t, d), must(l.Accept())
		wantErr(t, l.Close(), nil)
		_, err := l.Accept()
		wantErr(t, err, net.ErrClosed)
		_ = wantDialError(t, d, "refused")
		return l, near, far
	}
	t.Run("waits", func(t *testing.T) {
		l, near, far := start(t)
		done := make(chan error)
		go func() { done <- l.Shutdown(t.Context()) }()
		must(io.WriteString(far, "last"))
		wantErr(t, far.Close(), nil)
		wantRest(t, near, "last")
		wantErr(t, near.Close(), nil)
		wantErr(t, <-done, nil)
	})
	t.Run("cuts", func(t *testing.T) {
		l, near, far := start(t)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		wantErr(t, l.Shutdown(ctx), context.Canceled)
		for _, conn := range []net.Conn{near, far} {
			_, err := conn.Read(make([]byte, 1))
			wantErr(t, err, syscall.ECONNRESET)
		}
	})
}

func TestAListenerDropsAWithdrawnAuthority(t *testing.T) {
	var roots atomic.Pointer[x509.CertPool]
	roots.Store(meshCA.Pool())
	server := trust(orders, cart)
	server.Roots = func(context.Context) (*x509.CertPool, error) { return roots.Load(), nil }
	d := dialer(t, listenAndEcho(t, hbone.ListenConfig{Trust: server}).Addr(), trust(cart, orders))
	open, successor := dial(t, d), must(devca.New("successor"))

	both := meshCA.Pool()
	both.AppendCertsFromPEM(successor.PEM())
	for _, pool := range []*x509.CertPool{both, nil} {
		roots.Store(pool)
		wantEcho(t, dial(t, d))
	}
	roots.Store(successor.Pool())
	_ = wantDialError(t, d, "status 401")
	wantEcho(t, open)
}
