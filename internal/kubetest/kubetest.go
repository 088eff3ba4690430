// Package kubetest gives tests a real Kubernetes API server, with RBAC on. No kubelet or
// controller runs, so Pods have no status and namespaces get no service account by themselves.
package kubetest

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

const (
	// Issuer is the issuer of service accounts' tokens, and their default audience.
	Issuer = "https://kubernetes.default.svc.cluster.local"

	// The server needs ten seconds on an idle machine, and many times that on a busy one.
	startTimeout = 5 * time.Minute
	patience     = time.Minute
	pollInterval = 50 * time.Millisecond
	// startAttempts allows for a port that something else takes before the server does.
	startAttempts = 3
)

var errExited = errors.New("exited")

// Cluster is an API server and its etcd. It is safe for concurrent use.
type Cluster struct {
	// Address is 127.0.0.1:PORT, and URL is that with https://.
	Address, URL string
	// CA signed the server's certificate. Whoever has a certificate from it is the user of its common name.
	CA *devca.CA
	// AdminToken may do anything.
	AdminToken string

	client       *http.Client
	etcd, server *process
}

var shared = sync.OnceValues(func() (c *Cluster, err error) {
	for range startAttempts {
		if c, err = start(); !errors.Is(err, errExited) {
			break
		}
	}
	return c, err
})

// Shared returns the one cluster of this test binary, and starts it if need be. Tests keep
// apart by [Cluster.Namespace]. Without the programs it skips the test or, in CI, fails it.
func Shared(t testing.TB) *Cluster {
	t.Helper()
	for _, program := range []string{"etcd", "kube-apiserver"} {
		if _, err := exec.LookPath(program); err != nil {
			stop := t.Skipf
			if os.Getenv("CI") != "" {
				stop = t.Fatalf
			}
			stop("this test needs %s on PATH; conda-forge has it in the packages etcd and kubernetes-server", program)
		}
	}
	c, err := shared()
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func start() (*Cluster, error) {
	ports, err := freePorts(3)
	if err != nil {
		return nil, err
	}
	c := &Cluster{Address: fmt.Sprint("127.0.0.1:", ports[0]), AdminToken: rand.Text()}
	c.URL = "https://" + c.Address
	files, err := c.makeKeys()
	if err != nil {
		return nil, err
	}
	c.client = &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: c.CA.Pool()}}}

	clients, peers := fmt.Sprint("http://127.0.0.1:", ports[1]), fmt.Sprint("http://127.0.0.1:", ports[2])
	c.etcd, err = startProcess("etcd", nil, "--data-dir=data", "--listen-client-urls="+clients, "--advertise-client-urls="+clients,
		"--listen-peer-urls="+peers, "--initial-advertise-peer-urls="+peers, "--initial-cluster=default="+peers)
	if err != nil {
		return nil, err
	}
	c.server, err = startProcess("kube-apiserver", files, "--etcd-servers="+clients,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", fmt.Sprint("--secure-port=", ports[0]),
		"--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/16",
		"--tls-cert-file=server.crt", "--tls-private-key-file=server.key", "--client-ca-file=ca.crt",
		"--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-account-issuer="+Issuer,
		"--service-account-key-file=signer.key", "--service-account-signing-key-file=signer.key")
	if err != nil {
		c.etcd.stop()
		return nil, err
	}
	if err := c.awaitReady(); err != nil {
		c.server.stop()
		c.etcd.stop()
		return nil, err
	}
	return c, nil
}

// makeKeys returns the files that the API server reads.
func (c *Cluster) makeKeys() (files map[string][]byte, err error) {
	if c.CA, err = devca.New("kubernetes"); err != nil {
		return nil, err
	}
	server, err := c.CA.Issue(devca.Subject{DNSNames: []string{"kubernetes.default.svc"}, IPs: []net.IP{net.IPv4(127, 0, 0, 1)}})
	if err != nil {
		return nil, err
	}
	signer, err := c.CA.Issue(devca.Subject{CommonName: "signer", RSA: true})
	if err != nil {
		return nil, err
	}
	return map[string][]byte{
		"ca.crt": c.CA.PEM(), "server.crt": server.CertPEM, "server.key": server.KeyPEM, "signer.key": signer.KeyPEM,
		"tokens.csv": []byte(c.AdminToken + ",admin,admin,system:masters\n"),
	}, nil
}

func (c *Cluster) awaitReady() error {
	ctx, cancel := context.WithTimeout(context.Background(), startTimeout)
	defer cancel()
	for {
		if status, _, _ := c.send(ctx, http.MethodGet, "/readyz", "", ""); status == http.StatusOK {
			return nil
		}
		select {
		case <-c.etcd.exited:
			return errors.Join(errExited, c.etcd.failure("ended"))
		case <-c.server.exited:
			return errors.Join(errExited, c.server.failure("ended"))
		case <-ctx.Done():
			return c.server.failure("is not ready after " + startTimeout.String())
		case <-time.After(5 * pollInterval):
		}
	}
}
