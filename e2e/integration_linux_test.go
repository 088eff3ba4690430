package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	sample "github.com/envoyproxy/go-control-plane/pkg/test/resource/v3"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
)

const (
	controlPlaneModule = "github.com/envoyproxy/go-control-plane"
	// integrationVariable carries an integrationRun to the copy of this test in a namespace.
	integrationVariable  = "SENDLING_E2E_INTEGRATION"
	integrationSnapshots = 2
)

// integrationRun is one run of go-control-plane's scripts/integration.sh.
type integrationRun struct {
	Mode     xdsMode
	Mux, TLS bool

	Sendling, Driver, Upstream, Samples string
}

// The driver's ports are fixed, and its servers bind every interface, so each run gets a
// network namespace that has only loopback. Its requests time out after 100 ms, so the
// test is not parallel: it has the machine before the package's other tests start.
func TestGoControlPlaneIntegration(t *testing.T) {
	if encoded := os.Getenv(integrationVariable); encoded != "" {
		var run integrationRun
		if err := json.Unmarshal([]byte(encoded), &run); err != nil {
			t.Fatal(err)
		}
		run.insideNamespace(t)
		return
	}
	needNamespaces(t)
	base := integrationRun{
		Sendling: must(buildSendling())(t),
		Driver:   goOutput(t, "tool", "-n", controlPlaneModule+"/pkg/test/main"),
		Upstream: goOutput(t, "tool", "-n", controlPlaneModule+"/internal/upstream"),
		Samples:  filepath.Join(goOutput(t, "list", "-m", "-f", "{{.Dir}}", controlPlaneModule), "sample"),
	}
	for _, tt := range []struct {
		name     string
		mode     xdsMode
		mux, tls bool
	}{
		{"xds", modeXDS, false, false},
		{"xds-mux", modeXDS, true, false},
		{"ads", modeADS, false, false},
		{"rest", modeREST, false, false},
		{"delta", modeDelta, false, false},
		{"delta-ads", modeDeltaADS, false, false},
		{"ads-tls", modeADS, false, true},
		{"delta-tls", modeDelta, false, true},
	} {
		t.Run(tt.name, func(t *testing.T) {
			run := base
			run.Mode, run.Mux, run.TLS = tt.mode, tt.mux, tt.tls
			cmd := inNamespace("-test.run=^TestGoControlPlaneIntegration$", "-test.v", "-test.timeout=5m")
			cmd.Env = append(os.Environ(), integrationVariable+"="+string(must(json.Marshal(run))(t)), "GORACE=atexit_sleep_ms=0")
			if output, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: TestGoControlPlaneIntegration") {
				t.Errorf("in the namespace: %v\n%s", err, output)
			}
		})
	}
}

func goOutput(t *testing.T, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("go", args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(output))
}

// inNamespace runs this test binary again. Its children are in a PID namespace, and so end with it.
func inNamespace(args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET | syscall.CLONE_NEWPID | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	return cmd
}

func needNamespaces(t *testing.T) {
	t.Helper()
	cmd := inNamespace("-test.run=^TestGoControlPlaneIntegration$")
	// A run without a mode only raises loopback, which some systems forbid even in a namespace.
	cmd.Env = append(os.Environ(), integrationVariable+"={}")
	output, err := cmd.CombinedOutput()
	if err == nil {
		return
	}
	reason := fmt.Sprintf("this test needs unprivileged user and network namespaces: %v\n%s", err, output)
	if os.Getenv("CI") != "" {
		t.Fatal(reason)
	}
	t.Skip(reason)
}

func raiseLoopback(t *testing.T) {
	for _, device := range must(net.Interfaces())(t) {
		if device.Flags&net.FlagUp != 0 {
			t.Fatalf("%s is up, so this is no new network namespace; unset %s", device.Name, integrationVariable)
		}
	}
	socket := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))(t)
	defer unix.Close(socket)
	request := must(unix.NewIfreq("lo"))(t)
	request.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request); err != nil {
		t.Fatalf("raising loopback: %v", err)
	}
}

func (r integrationRun) insideNamespace(t *testing.T) {
	raiseLoopback(t)
	if r.Mode == "" {
		return
	}
	buildSendling = func() (string, error) { return r.Sendling, nil }
	const message = "-message=Hi, there!\n"
	upstream := exec.Command(r.Upstream, message)
	if err := upstream.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = upstream.Process.Kill()
		_ = upstream.Wait()
	})
	eventually(t, "the upstream answers", func() bool {
		resp, err := http.Get("http://127.0.0.1:18080")
		return err == nil && resp.Body.Close() == nil
	})

	// As in the script, the proxy starts before its control plane.
	bootstrap := must(os.ReadFile(filepath.Join(r.Samples, "bootstrap-"+string(r.Mode)+".yaml")))(t)
	p := launchProxy(t, string(bootstrap), "--drain-time-s", "1", "-l", "debug")
	if output, err := exec.Command(r.Driver, append(r.driverFlags(), message)...).CombinedOutput(); err != nil {
		t.Fatalf("the driver: %v\n%s", err, output)
	}

	// The control plane went with the driver, and the proxy keeps what it was last sent.
	r.wantLastSnapshot(t, p)
	wantNothingRejected(t, p)
}

// driverFlags gives each snapshot more time and more batches than the driver's 2 s and 5.
// One batch has to pass. The driver uses all of the time, however soon that is.
func (r integrationRun) driverFlags() []string {
	const delay = 150 * time.Millisecond
	window := 3 * time.Second
	if r.Mode == modeREST {
		window += 2 * time.Second // a poll can take a second to come
	}
	if raceEnabled() {
		window *= 2
	}
	runtimes := 1
	if r.Mode == modeADS {
		runtimes = 2
	}
	return []string{
		fmt.Sprint("-xds=", r.Mode), fmt.Sprint("-runtimes=", runtimes), fmt.Sprint("-mux=", r.Mux), fmt.Sprint("-tls=", r.TLS),
		fmt.Sprint("-u=", integrationSnapshots), fmt.Sprint("-r=", int(window/delay)), fmt.Sprint("-delay=", delay),
	}
}

// wantLastSnapshot makes up for the driver, whose later requests would pass on the first snapshot.
func (r integrationRun) wantLastSnapshot(t *testing.T, p *proxy) {
	last := sample.TestSnapshot{
		Xds: string(r.Mode), Version: fmt.Sprint("v", integrationSnapshots-1), TLS: r.TLS, UpstreamPort: 18080, BasePort: 9000,
		NumClusters: 4, NumHTTPListeners: 2, NumScopedHTTPListeners: 2, NumTCPListeners: 2,
	}
	if r.Mode == modeDelta {
		last.NumVHDSHTTPListeners = 2
	}
	snapshot := last.Generate()
	// The routes of replaced listeners are in use for as long as those drain.
	p.waitStat("listener_manager.total_listeners_draining", 0)
	eventually(t, "no routes of an earlier snapshot are left", func() bool {
		return len(p.dump().resources[rdsType]) <= len(snapshot.GetResources(rdsType))
	})
	dump := p.dump()
	wantEqual(t, "the version of the listeners", dump.versions[ldsType], last.Version)
	wantEqual(t, "the version of the clusters", dump.versions[cdsType], last.Version)
	for _, typeURL := range []string{ldsType, cdsType, rdsType, srdsType, edsType, sdsType} {
		sent, shown := snapshot.GetResources(typeURL), dump.resources[typeURL]
		wantEqual(t, "names of "+typeURL, fmt.Sprint(slices.Sorted(maps.Keys(shown))), fmt.Sprint(slices.Sorted(maps.Keys(sent))))
		if typeURL == sdsType || typeURL == edsType {
			continue // the one is redacted, and the other shown with its health
		}
		for name, want := range sent {
			// Discovered virtual hosts are shown inside their routes.
			if routes, ok := want.(*routev3.RouteConfiguration); ok && routes.GetVhds() != nil {
				continue
			}
			if !proto.Equal(shown[name], want) {
				t.Errorf("/config_dump has %s as\n%v\nwant\n%v", name, shown[name], want)
			}
		}
	}
}

func wantNothingRejected(t *testing.T, p *proxy) {
	counters := regexp.MustCompile(`(?m)^(\S+\.update_rejected): (\d+)$`).FindAllStringSubmatch(p.admin("/stats").body, -1)
	if len(counters) < 2 {
		t.Errorf("there are %d update_rejected counters, want those of LDS and CDS at least", len(counters))
	}
	for _, counter := range counters {
		wantEqual(t, counter[1], counter[2], "0")
	}
	// A counter goes when its resource does, but the log stays.
	if strings.Contains(p.stderr.String(), "update rejected") {
		t.Error("the log has a rejected update")
	}
}
