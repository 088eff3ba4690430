package main

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"text/template"
	"time"

	"github.com/sendling/sendling/bench/internal/report"
)

//go:embed configs
var configFiles embed.FS

// startLimit is how long a server may take to start.
const startLimit = 30 * time.Second

// parameters are filled into the configurations.
type parameters struct {
	// The rig sets these, unless BackendPort is set already.
	Port, AdminPort, BackendPort, Cores int
	Backends                            *backends

	// PeerPort is the far end of a tunnel, or the control plane.
	PeerPort int
	// ALPN is the protocol of a TLS listener, and empty for plaintext.
	ALPN                                 string
	HTTP2Upstream, JWT, AllowEcho, Delta bool
	// Crowded lifts the limits on connections, and Endless the route's timeout.
	Crowded, Endless bool
}

// rig is a working folder, the contenders, and the backends that they forward to.
// The contenders run on the first cores. This process and the backends share the last.
type rig struct {
	settings
	dir                  string
	proxyCores, loadCore string
	templates            *template.Template
	progress             *progress
	contenders           []contender
	keys                 *keys
	backends             *backends
	// setup describes the machine, and descriptors is how many a process may have.
	setup       string
	descriptors int
}

func newRig(ctx context.Context, s settings) (_ *rig, err error) {
	if runtime.GOOS != "linux" || runtime.NumCPU() < max(s.cores, 2) {
		return nil, fmt.Errorf("this needs Linux and %d cores", max(s.cores, 2))
	}
	if s.cores > 1 {
		s.peers = "none"
	}
	peers, err := findPeers(s.peers)
	if err != nil {
		return nil, err
	}
	r := &rig{
		settings: s, proxyCores: fmt.Sprint("0-", s.cores-1), loadCore: strconv.Itoa(runtime.NumCPU() - 1),
		templates: template.Must(template.ParseFS(configFiles, "configs/*")), progress: newProgress(os.Stderr),
	}
	if r.dir, err = os.MkdirTemp("", "sendling-bench-"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			r.close()
		}
	}()
	r.progress.heading = "setting up"
	r.progress.show("Sendling, keys and backends")
	if r.contenders, err = findSubjects(ctx, s.binaries, r.dir); err != nil {
		return nil, err
	}
	r.contenders = append(r.contenders, peers...)
	r.setup = describeSetup(ctx, r)
	if r.descriptors, err = raiseDescriptorLimit(2*s.size + spareDescriptors); err != nil {
		return nil, err
	}
	if r.keys, err = writeKeys(r.dir); err != nil {
		return nil, err
	}
	if err := r.startBackends(ctx); err != nil {
		return nil, err
	}
	return r, r.moveToLoadCore(ctx)
}

func (r *rig) moveToLoadCore(ctx context.Context) error {
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(400)
	if output, err := exec.CommandContext(ctx, "taskset", "-a", "-p", "-c", r.loadCore, strconv.Itoa(os.Getpid())).CombinedOutput(); err != nil {
		return fmt.Errorf("taskset: %w\n%s", err, output)
	}
	return nil
}

// among returns the Sendling binaries, and those of some peers that were chosen.
func (r *rig) among(peers ...product) []contender {
	return slices.DeleteFunc(slices.Clone(r.contenders), func(c contender) bool {
		return c.product != sendling && !slices.Contains(peers, c.product)
	})
}

// launch starts a proxy with configs/PRODUCT-PART.*, and returns once it takes connections.
func (r *rig) launch(ctx context.Context, c contender, part string, params parameters) (*process, error) {
	return r.launchOn(ctx, r.proxyCores, c, part, params)
}

func (r *rig) launchOn(ctx context.Context, cores string, c contender, part string, params parameters) (*process, error) {
	p, err := r.spawn(ctx, cores, c, part, params)
	if err != nil {
		return nil, err
	}
	if err := p.await(startLimit, p.listens); err != nil {
		p.stop()
		return nil, err
	}
	return p, nil
}

func (r *rig) spawn(ctx context.Context, cores string, c contender, part string, params parameters) (*process, error) {
	if err := freePorts(&params.Port, &params.AdminPort); err != nil {
		return nil, err
	}
	name, text, err := r.render(c.product, part, params)
	if err != nil {
		return nil, err
	}
	config := filepath.Join(r.dir, fmt.Sprint(params.Port, "-", name))
	if err := os.WriteFile(config, text, 0o600); err != nil {
		return nil, err
	}
	params.Cores = r.cores
	cmd := exec.CommandContext(ctx, "taskset", append([]string{"-c", cores}, c.command(config, params)...)...)
	// Nothing is inherited: GOGC or HTTPS_PROXY would change what is measured.
	cmd.Dir, cmd.Env = r.dir, []string{"HOME=" + r.dir, "BENCH_TOKEN=" + r.backends.Token}
	p := &process{cmd: cmd, part: part, address: loopback(params.Port), logPath: config + ".log"}
	if c.product == sendling {
		p.admin = loopback(params.AdminPort)
	}
	return p, p.start(ctx)
}

func (r *rig) render(program product, part string, params parameters) (name string, text []byte, err error) {
	found, _ := fs.Glob(configFiles, fmt.Sprintf("configs/%s-%s.*", program, part))
	if len(found) != 1 {
		return "", nil, fmt.Errorf("%s has no configuration for %s", program, part)
	}
	params.Backends, params.BackendPort = r.backends, cmp.Or(params.BackendPort, r.backends.Plain)
	var config bytes.Buffer
	err = r.templates.ExecuteTemplate(&config, path.Base(found[0]), params)
	return path.Base(found[0]), config.Bytes(), err
}

// record prints and saves one row's measurements.
func (r *rig) record(row string, series []report.Series) error {
	result := report.Result{Row: row, Setup: r.setup, Series: series}
	r.progress.clear()
	result.Print(os.Stdout)
	if r.save == "" {
		return nil
	}
	return report.Save(r.save, result)
}

func (r *rig) close() {
	r.progress.clear()
	if r.backends != nil {
		r.backends.stop()
	}
	_ = os.RemoveAll(r.dir)
}

func loopback(port int) string { return fmt.Sprint("127.0.0.1:", port) }

// freePorts fills in the ports that are zero, each with another.
func freePorts(ports ...*int) (err error) {
	for _, port := range ports {
		if *port != 0 {
			continue
		}
		listener, listenErr := net.Listen("tcp4", loopback(0))
		if err = errors.Join(err, listenErr); listenErr == nil {
			defer listener.Close()
			*port = portOf(listener)
		}
	}
	return err
}

func portOf(listener net.Listener) int { return listener.Addr().(*net.TCPAddr).Port }
