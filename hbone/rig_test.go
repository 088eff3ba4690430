package hbone_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/sendling/sendling/hbone"
	"github.com/sendling/sendling/internal/devca"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	cart   = "spiffe://cluster.local/ns/shop/sa/cart"
	orders = "spiffe://cluster.local/ns/shop/sa/orders"
	target = "orders.shop:8080"
)

var meshCA = must(devca.New("mesh"))

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func issue(ca *devca.CA, identity string) *tls.Certificate {
	return &must(ca.Issue(devca.Subject{URIs: []string{identity}, IPs: []net.IP{net.IPv4(127, 0, 0, 1)}})).TLS
}

func constant[T any](value T) func(context.Context) (T, error) {
	return func(context.Context) (T, error) { return value, nil }
}

// certificateOf and meshRoots stand for a program's source of credentials.
func certificateOf(identity string) func(context.Context) (*tls.Certificate, error) {
	return constant(issue(meshCA, identity))
}

func meshRoots(context.Context) (*x509.CertPool, error) { return meshCA.Pool(), nil }

func trust(own string, peers ...string) hbone.Trust {
	return hbone.Trust{Certificate: certificateOf(own), Roots: meshRoots, Peers: peers}
}

func listen(t *testing.T, config hbone.ListenConfig) *hbone.Listener {
	l := must(hbone.Listen("tcp", "127.0.0.1:0", config))
	t.Cleanup(func() { _ = l.Shutdown(t.Context()) })
	return l
}

// listenAndEcho sends back what each tunnel carries.
func listenAndEcho(t *testing.T, config hbone.ListenConfig) *hbone.Listener {
	var echoing sync.WaitGroup
	t.Cleanup(echoing.Wait)
	l := listen(t, config)
	echoing.Go(func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			echoing.Go(func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			})
		}
	})
	return l
}

func dialer(t *testing.T, via net.Addr, trust hbone.Trust) *hbone.Dialer {
	d := &hbone.Dialer{Via: via.String(), Trust: trust}
	t.Cleanup(func() { _ = d.Close() })
	return d
}

func dial(t *testing.T, d *hbone.Dialer) *hbone.Conn {
	t.Helper()
	conn, err := d.DialContext(t.Context(), "tcp", target)
	wantErr(t, err, nil)
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	return conn.(*hbone.Conn)
}

func wantDialError(t *testing.T, d *hbone.Dialer, text string) error {
	t.Helper()
	_, err := d.DialContext(t.Context(), "tcp", target)
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got the error %v, want one with %q", err, text)
	}
	return err
}

func wantEcho(t *testing.T, conn io.ReadWriter) {
	t.Helper()
	_, err := io.WriteString(conn, "hello")
	wantErr(t, err, nil)
	wantRest(t, io.LimitReader(conn, 5), "hello")
}

func wantRest(t *testing.T, from io.Reader, text string) {
	t.Helper()
	got, err := io.ReadAll(from)
	wantErr(t, err, nil)
	if string(got) != text {
		t.Fatalf("read %d bytes, %.40q; want %d, %.40q", len(got), got, len(text), text)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func wantErr(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got the error %v, want %v", got, want)
	}
}
