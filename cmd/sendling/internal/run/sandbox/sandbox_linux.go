package sandbox

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sendling/sendling/cmd/sendling/internal/run/child"
)

const namespaceFix = "--isolate needs Linux 5.12 and unprivileged user namespaces, which a sysctl, AppArmor or a container's profile may forbid"

// request is a message to the first process. It asks for one of three things.
type request struct {
	Network, Address string

	Plan    *Plan
	Command child.Command

	Signal  syscall.Signal
	ToGroup bool
}

// report answers a request for a socket or a command, or says that the command stopped or ended.
type report struct {
	Failure *child.StartError
	Status  syscall.WaitStatus
}

// Sandbox is a set of namespaces, with their first process.
type Sandbox struct {
	init *exec.Cmd
	// control carries requests and reports, and sockets the descriptors that were asked for.
	control, sockets *os.File
	requests         *gob.Encoder
	reports          *gob.Decoder
	// annex is nil if there is none.
	annex *openAnnex
}

// Open makes the namespaces, and runs this program in them with args, which must lead to [Init].
// It must precede [child.Protect], after which only root could map a child's IDs. The goroutine
// must stay locked to its thread until Close.
func Open(args []string) (*Sandbox, error) {
	for _, stream := range []*os.File{os.Stdin, os.Stdout, os.Stderr} {
		if info, err := stream.Stat(); err == nil && info.IsDir() {
			return nil, fmt.Errorf("%s is a folder, which would lead out of the isolation; redirect it", stream.Name())
		}
	}
	control, theirControl, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer theirControl.Close()
	sockets, theirSockets, err := socketPair()
	if err != nil {
		return nil, errors.Join(err, control.Close())
	}
	defer theirSockets.Close()
	s := &Sandbox{control: control, sockets: sockets, requests: gob.NewEncoder(control), reports: gob.NewDecoder(control)}
	s.init = &exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{"sendling"}, args...), Env: []string{},
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, ExtraFiles: []*os.File{theirControl, theirSockets},
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}},
			AmbientCaps: []uintptr{
				unix.CAP_SYS_ADMIN, unix.CAP_SYS_CHROOT, unix.CAP_SYS_RESOURCE, unix.CAP_NET_ADMIN, unix.CAP_NET_BIND_SERVICE, unix.CAP_SETPCAP,
			},
			Pdeathsig: syscall.SIGKILL,
		},
	}
	if err := s.init.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot make the namespaces: %w; %s", err, namespaceFix), control.Close(), sockets.Close())
	}
	return s, nil
}

func socketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "sandbox"), os.NewFile(uintptr(fds[1]), "sandbox"), nil
}

func (s *Sandbox) ask(r request) error {
	if err := s.requests.Encode(r); err != nil {
		return fmt.Errorf("the isolation's first process is gone: %w", err)
	}
	_, err := s.nextReport()
	return err
}

// Listen opens a socket in the command's network. It must precede Start.
func (s *Sandbox) Listen(network, address string) (net.Listener, error) {
	if err := s.ask(request{Network: network, Address: address}); err != nil {
		return nil, err
	}
	rights := make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := unix.Recvmsg(int(s.sockets.Fd()), make([]byte, 1), rights, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("recvmsg", err)
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(rights[:size]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) != 1 {
		return nil, errors.New("no socket came from the namespace; raise the limit on open files")
	}
	file := os.NewFile(uintptr(fds[0]), address)
	defer file.Close()
	return net.FileListener(file)
}

// Start carries out the plan, and starts the command only if all of it could be.
func (s *Sandbox) Start(plan *Plan, c child.Command) (child.Process, error) {
	return s, s.ask(request{Plan: plan, Command: c})
}

// Signal implements [child.Process].
func (s *Sandbox) Signal(signal syscall.Signal, toGroup bool) {
	_ = s.requests.Encode(request{Signal: signal, ToGroup: toGroup}) // Wait tells if nobody listens.
}

// Wait implements [child.Process]. What the command leaves behind ends with it.
func (s *Sandbox) Wait() (syscall.WaitStatus, error) {
	status, err := s.nextReport()
	if !status.Stopped() {
		s.end()
	}
	return status, err
}

func (s *Sandbox) nextReport() (syscall.WaitStatus, error) {
	var r report
	if err := s.reports.Decode(&r); err != nil {
		return 0, fmt.Errorf("the isolation's first process is gone: %w", err)
	}
	if r.Failure != nil {
		return 0, r.Failure
	}
	return r.Status, nil
}

// Close ends every process in the sandbox. The error says what stays in the annex.
func (s *Sandbox) Close() error {
	s.end()
	_ = s.control.Close()
	_ = s.sockets.Close()
	if s.annex == nil {
		return nil
	}
	return s.annex.moveUp()
}

func (s *Sandbox) end() {
	_ = s.init.Process.Kill()
	_ = s.init.Wait()
}

func linkCount(info fs.FileInfo) uint64 {
	return uint64(info.Sys().(*syscall.Stat_t).Nlink) //nolint:unconvert // its type varies with the architecture
}
