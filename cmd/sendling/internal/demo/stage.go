package demo

import (
	"context"
	"crypto/tls"
	_ "embed"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"text/template"
	"time"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/proxy"
)

//go:embed envoy.yaml
var bootstrapTemplate string

// stage is the proxy and everything around it.
type stage struct {
	// folder holds the token server's files and socket.
	folder          string
	identity        *identityProvider
	orders, billing *upstream
	// gatewayCA signs the proxy's client certificates. Billing's own is signed by another.
	gatewayCA    *devca.CA
	certificates int
	addresses    addresses
	proxy        *proxy.Proxy

	stops   []func()
	serving sync.WaitGroup
}

// addresses are filled into the bootstrap.
type addresses struct {
	SDSSocket                             string
	IdentityPort, OrdersPort, BillingPort int
}

func (s *stage) start(ctx context.Context, log *slog.Logger) (err error) {
	if s.folder, err = os.MkdirTemp("", "sendling-demo"); err != nil {
		return err
	}
	s.stops = append(s.stops, func() { _ = os.RemoveAll(s.folder) })
	s.orders, s.billing = &upstream{name: "orders"}, &upstream{name: "billing"}
	if s.identity, err = newIdentityProvider(); err != nil {
		return err
	}
	billingTLS, err := s.issueSecrets()
	if err != nil {
		return err
	}
	if err := s.startTokenServer(log); err != nil {
		return err
	}
	if s.addresses.IdentityPort, err = s.serveHTTP(s.identity, nil); err != nil {
		return err
	}
	if s.addresses.OrdersPort, err = s.serveHTTP(s.orders, nil); err != nil {
		return err
	}
	if s.addresses.BillingPort, err = s.serveHTTP(s.billing, billingTLS); err != nil {
		return err
	}
	return s.startProxy(ctx, log)
}

// issueSecrets writes the token server's files, and returns billing's side of the mutual TLS.
func (s *stage) issueSecrets() (*tls.Config, error) {
	billingCA, err := devca.New("billing CA")
	if err != nil {
		return nil, err
	}
	billing, err := billingCA.Issue(devca.Subject{DNSNames: []string{"billing.internal"}})
	if err != nil {
		return nil, err
	}
	if s.gatewayCA, err = devca.New("gateway CA"); err != nil {
		return nil, err
	}
	_, ordersErr := s.pushToken(s.orders)
	_, billingErr := s.pushToken(s.billing)
	_, err = s.pushCertificate()
	return &tls.Config{
		Certificates: []tls.Certificate{billing.TLS},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    s.gatewayCA.Pool(),
	}, errors.Join(err, ordersErr, billingErr, s.store("billing-ca.pem", billingCA.PEM()))
}

func (s *stage) pushToken(u *upstream) (number int, err error) {
	token, number := u.issueToken()
	return number, s.store(u.name+"-token", []byte(token))
}

func (s *stage) pushCertificate() (name string, err error) {
	s.certificates++
	name = fmt.Sprint("gateway-", s.certificates)
	leaf, err := s.gatewayCA.Issue(devca.Subject{CommonName: name})
	if err == nil {
		err = s.store("gateway.pem", slices.Concat(leaf.CertPEM, leaf.KeyPEM))
	}
	return name, err
}

func (s *stage) startProxy(ctx context.Context, log *slog.Logger) error {
	var text strings.Builder
	if err := template.Must(template.New("").Parse(bootstrapTemplate)).Execute(&text, s.addresses); err != nil {
		return err
	}
	bootstrap, err := config.Read(config.Source{YAML: text.String()})
	if err != nil {
		return err
	}
	if s.proxy, err = proxy.Start(ctx, bootstrap, proxy.WithLogger(log)); err != nil {
		return err
	}
	s.stops = append(s.stops, s.proxy.Close)
	select {
	case <-s.proxy.Ready():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *stage) serveHTTP(handler http.Handler, tlsConfig *tls.Config) (port int, err error) {
	server := &http.Server{Handler: handler, TLSConfig: tlsConfig, ReadHeaderTimeout: time.Minute}
	serve := server.Serve
	if tlsConfig != nil {
		serve = func(l net.Listener) error { return server.ServeTLS(l, "", "") }
	}
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, err
	}
	s.serving.Go(func() { _ = serve(listener) })
	s.stops = append(s.stops, func() { _ = server.Close() })
	return listener.Addr().(*net.TCPAddr).Port, nil
}

func (s *stage) stop() {
	for _, stop := range slices.Backward(s.stops) {
		stop()
	}
	s.serving.Wait()
}
