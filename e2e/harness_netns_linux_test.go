package e2e

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// netnsVariable carries the binary's path to the copy of a test in a namespace.
const netnsVariable = "SENDLING_E2E_NETNS"

// inOwnNetwork runs the body of a top-level test in a copy of this process that is root
// in namespaces of its own, and so can make hosts. Nothing in there can reach the real network.
func inOwnNetwork(t *testing.T, body func(t *testing.T)) {
	t.Helper()
	if binary := os.Getenv(netnsVariable); binary != "" {
		raiseLoopback(t)
		buildSendling = func() (string, error) { return binary, nil }
		body(t)
		return
	}
	t.Parallel()
	for _, name := range []string{"ip", "nft"} {
		if _, err := networkTool(name); err != nil {
			reason := fmt.Sprint("this test needs iproute2 and nftables: ", err)
			if os.Getenv("CI") != "" {
				t.Fatal(reason)
			}
			t.Skip(reason)
		}
	}
	needNamespaces(t)
	cmd := inNamespace("-test.run=^"+regexp.QuoteMeta(t.Name())+"$", "-test.v", "-test.timeout=5m")
	cmd.Env = append(os.Environ(), netnsVariable+"="+must(buildSendling())(t), "GORACE=atexit_sleep_ms=0")
	if output, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		t.Errorf("in the namespace: %v\n%s", err, output)
	} else {
		t.Logf("in the namespace:\n%s", output)
	}
}

// networkTool also looks where only root's PATH leads.
func networkTool(name string) (string, error) {
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	return exec.LookPath("/usr/sbin/" + name)
}

// netHost is a network namespace. It starts with nothing but loopback.
type netHost struct {
	t         *testing.T
	namespace *os.File
	links     int
}

// newNetHost works only within inOwnNetwork.
func newNetHost(t *testing.T) *netHost {
	t.Helper()
	h := &netHost{t: t}
	visitNetwork(t, func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() { h.namespace = must(openThreadNetwork())(t) })
	t.Cleanup(func() { _ = h.namespace.Close() })
	h.ip("link set lo up")
	return h
}

func openThreadNetwork() (*os.File, error) { return os.Open("/proc/thread-self/ns/net") }

func visitNetwork(t *testing.T, enter func() error, act func()) {
	t.Helper()
	runtime.LockOSThread()
	home := must(openThreadNetwork())(t)
	defer home.Close()
	if err := enter(); err != nil {
		t.Fatalf("entering a network namespace: %v", err)
	}
	defer func() {
		if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
			t.Fatalf("leaving a network namespace: %v", err)
		}
		runtime.UnlockOSThread()
	}()
	act()
}

// do has the sockets that act opens, and the processes that it starts, live on the host.
// Those of other goroutines do not, and net/http's client dials in one: see expose.
func (h *netHost) do(act func()) {
	h.t.Helper()
	visitNetwork(h.t, func() error { return unix.Setns(int(h.namespace.Fd()), unix.CLONE_NEWNET) }, act)
}

func (h *netHost) runTool(name, input string, files []*os.File, args ...string) {
	h.t.Helper()
	cmd := exec.Command(must(networkTool(name))(h.t), args...)
	cmd.Stdin, cmd.ExtraFiles = strings.NewReader(input), files
	h.do(func() {
		if output, err := cmd.CombinedOutput(); err != nil {
			h.t.Fatalf("%v: %v\n%s%s", cmd, err, output, input)
		}
	})
}

// ip runs one command of iproute2.
func (h *netHost) ip(command string) {
	h.t.Helper()
	h.runTool("ip", "", nil, strings.Fields(command)...)
}

// nft loads rules.
func (h *netHost) nft(rules string) {
	h.t.Helper()
	h.runTool("nft", rules, nil, "-f", "-")
}

// join connects two hosts by a veth pair, and gives each end its addresses, such as 10.0.0.1/24.
// A host's ends are named eth0, eth1 and so on.
func (h *netHost) join(addresses []string, peer *netHost, peerAddresses []string) {
	h.t.Helper()
	h.runTool("ip", "", []*os.File{peer.namespace},
		"link", "add", "name", h.nextDevice(), "type", "veth", "peer", "name", peer.nextDevice(), "netns", "/proc/self/fd/3")
	device, peerDevice := h.raiseDevice(addresses), peer.raiseDevice(peerAddresses)
	h.awaitCarrier(device)
	peer.awaitCarrier(peerDevice)
}

func (h *netHost) nextDevice() string { return fmt.Sprint("eth", h.links) }

func (h *netHost) raiseDevice(addresses []string) (device string) {
	h.t.Helper()
	device = h.nextDevice()
	h.links++
	for _, address := range addresses {
		command := "address add " + address + " dev " + device
		if netip.MustParsePrefix(address).Addr().Is6() {
			command += " nodad" // or it cannot be used for a second or two
		}
		h.ip(command)
	}
	h.ip("link set " + device + " up")
	return device
}

func (h *netHost) awaitCarrier(device string) {
	h.t.Helper()
	h.do(func() {
		eventually(h.t, device+" is running", func() bool { return must(net.InterfaceByName(device))(h.t).Flags&net.FlagRunning != 0 })
	})
}

func (h *netHost) listen(address string) (l net.Listener) {
	h.t.Helper()
	h.do(func() { l = must(net.Listen("tcp", address))(h.t) })
	h.t.Cleanup(func() { _ = l.Close() })
	return l
}

func (h *netHost) dial(address string) (conn *rawConn) {
	h.t.Helper()
	h.do(func() { conn = dialRaw(h.t, address) })
	return conn
}

// expose returns an address on the test's own loopback that leads to one on the host,
// which target is asked for at each connection.
func (h *netHost) expose(target func() string) string {
	l := must(net.Listen("tcp4", "127.0.0.1:0"))(h.t)
	var running sync.WaitGroup
	h.t.Cleanup(func() {
		_ = l.Close()
		running.Wait()
	})
	running.Go(func() {
		for {
			outer, err := l.Accept()
			if err != nil {
				return
			}
			running.Go(func() { h.carry(outer, target()) })
		}
	})
	return l.Addr().String()
}

// carry ends both directions with the first, which suits HTTP.
func (h *netHost) carry(outer net.Conn, address string) {
	defer outer.Close()
	var inner net.Conn
	var err error
	if h.do(func() { inner, err = net.Dial("tcp", address) }); err != nil {
		return
	}
	var requests sync.WaitGroup
	requests.Go(func() {
		_, _ = io.Copy(inner, outer)
		_ = inner.Close()
	})
	_, _ = io.Copy(outer, inner)
	_ = outer.Close()
	requests.Wait()
}

// startProxy runs the binary on the host, with an admin port that the test can reach.
func (h *netHost) startProxy(bootstrap string, flags ...string) (p *proxy) {
	h.t.Helper()
	var admin string
	launched := make(chan struct{})
	// Made first, so that it is still there when the proxy's pages are inspected at the end.
	exposed := h.expose(func() string {
		<-launched
		return admin
	})
	h.do(func() { p = launchProxy(h.t, bootstrap, flags...) })
	admin, p.adminURL = strings.TrimPrefix(p.adminURL, "http://"), "http://"+exposed
	close(launched)
	p.waitReady()
	return p
}
