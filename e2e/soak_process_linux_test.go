package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
)

// soakProcess is a child that can be killed, frozen and started again. Every line that it writes is inspected.
type soakProcess struct {
	s       *soak
	name    string
	command func() *exec.Cmd
	// readyMark is in the line by which it says that it serves.
	readyMark string

	cmd         *exec.Cmd
	exited      chan struct{}
	ready, ends atomic.Bool

	mu       sync.Mutex
	lastLogs []string
}

func (s *soak) startProcess(name, readyMark string, command func() *exec.Cmd) *soakProcess {
	p := &soakProcess{s: s, name: name, command: command, readyMark: readyMark}
	s.processes[name] = p
	p.start()
	s.t.Cleanup(func() {
		p.kill()
		if s.t.Failed() {
			s.t.Logf("the last lines of %s:\n%s", name, strings.Join(p.lastLogs, ""))
		}
	})
	return p
}

// startPeer runs this test binary again, in a role.
func (s *soak) startPeer(role string) {
	s.startProcess(role, soakPeerReady, func() *exec.Cmd {
		cmd := exec.Command(must(os.Executable())(s.t), "-test.run=^TestSoak$", "-soak="+soakDuration.String())
		// A peer that is killed cannot remove its temporary files.
		cmd.Env = append(os.Environ(), soakRoleVariable+"="+role, soakAddressVariable+"="+s.addresses[role], "TMPDIR="+string(s.folder))
		return cmd
	})
}

func (s *soak) startTokenServer() {
	s.write("sds.yaml", s.tokenServerFile())
	s.startProcess(soakTokenServer, "protocol=admin", func() *exec.Cmd {
		return sendling(s.t, "sds", "-l", "trace", "-c", s.folder.path("sds.yaml"))
	})
}

// soakProxy is a Sendling that lasts. Of the proxy, only the methods that use the admin port work.
type soakProxy struct {
	*proxy
	process *soakProcess
}

func (s *soak) startProxy(name, bootstrap string) soakProxy {
	s.write(name+".yaml", bootstrap)
	process := s.startProcess(name, "starting workers", func() *exec.Cmd {
		return sendling(s.t, "-c", s.folder.path(name+".yaml"), "-l", "trace", "--drain-strategy", "immediate", "--admin-address-path", s.folder.path(name+".admin"))
	})
	process.awaitReady()
	p := soakProxy{&proxy{t: s.t, adminURL: "http://" + s.folder.read(name+".admin")}, process}
	s.t.Cleanup(func() {
		if s.t.Failed() && !process.ends.Load() {
			s.t.Logf("what the %s holds: %v", name, p.statsMatching("_active$"))
		}
	})
	return p
}

func (p *soakProcess) start() {
	cmd, exited, started := p.command(), make(chan struct{}), make(chan error)
	lines := must(cmd.StdoutPipe())(p.s.t)
	logs := must(cmd.StderrPipe())(p.s.t)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	p.ready.Store(false)
	p.ends.Store(false)
	go func() {
		// Pdeathsig fires when the thread that started the child ends, so keep that thread from other tests.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		err := cmd.Start()
		if started <- err; err != nil {
			return
		}
		var reading sync.WaitGroup
		reading.Go(func() { p.read(lines) })
		reading.Go(func() { p.read(logs) })
		reading.Wait()
		if err := cmd.Wait(); !p.ends.Swap(true) {
			p.s.violate("%s exited by itself: %v", p.name, err)
		}
	}()
	if err := <-started; err != nil {
		p.s.t.Fatal(err)
	}
	p.cmd, p.exited = cmd, exited
}

func (p *soakProcess) read(from io.Reader) {
	for reader := bufio.NewReader(from); ; {
		line, err := reader.ReadString('\n')
		if p.inspect(line); err != nil {
			return
		}
	}
}

func (p *soakProcess) inspect(line string) {
	p.s.wantNoSecret("the output of "+p.name, line)
	switch {
	case strings.HasPrefix(line, soakPeerViolation), strings.Contains(line, "panicked"), strings.Contains(line, "DATA RACE"):
		p.s.violate("%s: %s", p.name, line)
	case strings.Contains(line, p.readyMark):
		p.ready.Store(true)
	case strings.HasPrefix(line, soakPlaneEvent):
		p.s.plane.events.add(strings.TrimSpace(strings.TrimPrefix(line, soakPlaneEvent)), 1)
	case strings.HasPrefix(line, soakAccessLine):
		p.s.noteTunnel(line)
		return
	case strings.Contains(line, "=grpc-token ") && !strings.Contains(line, "error="):
		// Its renewals would crowd out all else.
		return
	}
	const kept = 60
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lastLogs = append(p.lastLogs, line); len(p.lastLogs) > kept && !p.ends.Load() {
		p.lastLogs = p.lastLogs[1:]
	}
}

// dumpGoroutines ends the process, whose last lines are then its stacks.
func (p *soakProcess) dumpGoroutines() {
	p.ends.Store(true)
	p.signal(syscall.SIGQUIT)
	<-p.exited
}

func (p *soakProcess) awaitReady() { p.s.await(p.name+" is ready", p.ready.Load) }

func (p *soakProcess) kill() {
	p.ends.Store(true)
	_ = p.cmd.Process.Kill()
	<-p.exited
}

func (p *soakProcess) freeze() {
	p.signal(syscall.SIGSTOP)
	p.s.await(p.name+" has stopped", func() bool {
		return strings.Contains(string(must(os.ReadFile(p.procFile("status")))(p.s.t)), "State:\tT")
	})
}

func (p *soakProcess) signal(signal syscall.Signal) {
	if err := p.cmd.Process.Signal(signal); err != nil {
		p.s.t.Fatalf("signalling %s: %v", p.name, err)
	}
}

func (p *soakProcess) procFile(name string) string {
	return fmt.Sprintf("/proc/%d/%s", p.cmd.Process.Pid, name)
}

func (s *soak) wantNoSecret(where, text string) {
	if holdsSoakSecret(text) {
		s.violate("%s shows a credential: %.2000s", where, text)
	}
}

func (s *soak) inspectAdminPorts() {
	for _, p := range []soakProxy{s.gateway, s.terminator} {
		for _, page := range []string{"/config_dump", "/stats", "/ready/waiting", "/server_info", "/control_plane", "/certs", "/clusters", "/status.json"} {
			s.inspectPage(p.process.name, p.proxy, page)
		}
	}
	s.inspectPage(soakTokenServer, &proxy{t: s.t, adminURL: "http://" + s.addresses[soakTokenServer]}, "/metrics")
}

func (s *soak) inspectPage(name string, p *proxy, page string) {
	got := p.admin(page)
	if got.status != http.StatusOK {
		s.violate("%s of %s gave status %d", page, name, got.status)
	}
	s.wantNoSecret(page+" of "+name, got.body)
}
