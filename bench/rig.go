package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"embed"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"text/template"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

//go:embed configs
var configFiles embed.FS

// The proxy has one core to itself. The backend and the load share the other.
const (
	proxyCore = "0"
	loadCore  = "1"
	warmUp    = 2 * time.Second
)

// contender is a server, with the template of its configuration.
type contender struct {
	name, config string
	command      []string
}

// parameters are filled into the configurations.
type parameters struct {
	Port, BackendPort  int
	TLS, HTTP2Upstream bool
	Token, Reply       string
}

// rig is a working folder and the backend that every proxy forwards to.
type rig struct {
	dir        string
	templates  *template.Template
	parameters parameters
	contenders []contender
	backend    *process
}

type sample struct{ microseconds, perSecond, peakMiB float64 }

func newRig(ctx context.Context, binary string) (_ *rig, err error) {
	if runtime.GOOS != "linux" || runtime.NumCPU() < 2 {
		return nil, errors.New("this needs Linux and two cores")
	}
	for _, program := range []string{"haproxy", "nginx", "wrk", "h2load", "taskset"} {
		if _, err := exec.LookPath(program); err != nil {
			return nil, fmt.Errorf("%s is not on PATH; on Debian, install haproxy, nginx, wrk and nghttp2-client, and add /usr/sbin to PATH", program)
		}
	}
	r := &rig{
		templates:  template.Must(template.ParseFS(configFiles, "configs/*")),
		parameters: parameters{Token: rand.Text(), Reply: strings.Repeat("x", replySize)},
	}
	if r.dir, err = os.MkdirTemp("", "sendling-bench-"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			r.close()
		}
	}()
	if binary, err = r.findBinary(ctx, binary); err != nil {
		return nil, err
	}
	if err := r.writeCertificate(); err != nil {
		return nil, err
	}
	nginx := func(config string) []string { return []string{"nginx", "-e", "stderr", "-p", r.dir, "-c", config} }
	r.contenders = []contender{
		{"sendling", "sendling.yaml", []string{binary, "-c", "sendling.yaml", "--concurrency", "1", "-l", "warning"}},
		{"haproxy", "haproxy.cfg", []string{"haproxy", "-db", "-f", "haproxy.cfg"}},
		{"nginx", "nginx.conf", nginx("nginx.conf")},
	}
	if r.parameters.BackendPort, err = freePort(); err != nil {
		return nil, err
	}
	r.backend, err = r.launch(ctx, contender{"backend", "backend.conf", nginx("backend.conf")}, r.parameters, loadCore, r.parameters.BackendPort)
	return r, err
}

func (r *rig) findBinary(ctx context.Context, given string) (string, error) {
	if given != "" {
		return filepath.Abs(given)
	}
	binary := filepath.Join(r.dir, "sendling")
	output, err := exec.CommandContext(ctx, "go", "build", "-o", binary, "github.com/sendling/sendling/cmd/sendling").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("go build: %w\n%s", err, output)
	}
	return binary, nil
}

func (r *rig) writeCertificate() error {
	ca, err := devca.New("bench CA")
	if err != nil {
		return err
	}
	leaf, err := ca.Issue(devca.Subject{CommonName: "localhost", DNSNames: []string{"localhost"}})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(r.dir, "server.pem"), append(leaf.CertPEM, leaf.KeyPEM...), 0o600)
}

func (r *rig) launch(ctx context.Context, c contender, params parameters, core string, port int) (*process, error) {
	var config bytes.Buffer
	if err := r.templates.ExecuteTemplate(&config, c.config, params); err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(r.dir, c.config), config.Bytes(), 0o600); err != nil {
		return nil, err
	}
	return startServer(pinned(ctx, core, c.command), r.dir, loopback(port))
}

func (r *rig) launchProxy(ctx context.Context, c contender, params parameters) (p *process, address string, err error) {
	if params.Port, err = freePort(); err != nil {
		return nil, "", err
	}
	p, err = r.launch(ctx, c, params, proxyCore, params.Port)
	return p, loopback(params.Port), err
}

// measure starts a fresh proxy, warms it up, and times one run of the load.
func (r *rig) measure(ctx context.Context, c contender, s scenario, duration time.Duration) (sample, error) {
	params := r.parameters
	params.TLS = s.tls
	proxy, address, err := r.launchProxy(ctx, c, params)
	if err != nil {
		return sample{}, err
	}
	defer proxy.stop()
	load := func(duration time.Duration) (requests int, err error) {
		output, err := pinned(ctx, loadCore, s.command(address, duration)).CombinedOutput()
		if err != nil {
			return 0, fmt.Errorf("%w\n%s", err, output)
		}
		return s.count(string(output))
	}

	if _, err := load(warmUp); err != nil {
		return sample{}, err
	}
	before, errBefore := proxy.cpuTime()
	requests, errLoad := load(duration)
	after, errAfter := proxy.cpuTime()
	peak, errPeak := proxy.peakMiB()
	return sample{
		microseconds: float64((after - before).Microseconds()) / float64(requests),
		perSecond:    float64(requests) / duration.Seconds(),
		peakMiB:      peak,
	}, errors.Join(errBefore, errLoad, errAfter, errPeak)
}

func (r *rig) close() {
	if r.backend != nil {
		r.backend.stop()
	}
	_ = os.RemoveAll(r.dir)
}

func loopback(port int) string { return fmt.Sprint("127.0.0.1:", port) }

func freePort() (int, error) {
	listener, err := net.Listen("tcp4", loopback(0))
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port, nil
}
