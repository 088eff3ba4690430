package sandbox

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sendling/sendling/cmd/sendling/internal/run/child"
)

// The descriptors that Open passes on.
const controlFD, socketsFD = 3, 4

// Init is the life of the namespaces' first process. The process must exit when it returns, which
// ends all others.
func Init() error {
	if os.Getpid() != 1 {
		return errors.New("this is a step of --isolate, and of no use by itself")
	}
	// Capabilities and filters belong to a thread, and the command inherits this one's.
	runtime.LockOSThread()
	// The terminal's signals reach the command by themselves, and the others come as requests.
	child.Catch(make(chan os.Signal, 1))
	control := os.NewFile(controlFD, "sandbox")
	requests, reports := gob.NewDecoder(control), gob.NewEncoder(control)
	unprepared := cmp.Or(step("protect the first process", child.Protect()), step("bring up loopback", raiseLoopback()))
	for {
		var r request
		if requests.Decode(&r) != nil {
			return nil
		}
		var process *child.Local
		err := unprepared
		if err == nil && r.Plan == nil {
			err = sendListener(r.Network, r.Address)
		} else if err == nil {
			process, err = start(r.Plan, r.Command)
		}
		if reports.Encode(report{Failure: asFailure(err)}) != nil {
			return nil
		}
		if process != nil {
			serve(process, requests, reports)
			return nil
		}
	}
}

// serve returns when the other end has gone.
func serve(process *child.Local, requests *gob.Decoder, reports *gob.Encoder) {
	process.ReapsOrphans = true
	go func() {
		for {
			status, err := process.Wait()
			if reports.Encode(report{Failure: asFailure(err), Status: status}) != nil || !status.Stopped() {
				return
			}
		}
	}()
	for {
		var r request
		if requests.Decode(&r) != nil {
			return
		}
		process.Signal(r.Signal, r.ToGroup)
	}
}

func asFailure(err error) *child.StartError {
	if failure, ok := errors.AsType[*child.StartError](err); ok || err == nil {
		return failure
	}
	return &child.StartError{Status: child.StatusFailed, Text: err.Error()}
}

func step(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot %s: %w; %s", what, err, namespaceFix)
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	device, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	device.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, device)
}

func sendListener(network, address string) error {
	listener, err := net.Listen(network, address)
	if err != nil {
		return fmt.Errorf("%w; the command's network has only loopback, so give each port its own address there", err)
	}
	defer listener.Close()
	raw, err := listener.(*net.TCPListener).SyscallConn()
	if err != nil {
		return err
	}
	failed := raw.Control(func(fd uintptr) { err = unix.Sendmsg(socketsFD, []byte{0}, unix.UnixRights(int(fd)), nil, 0) })
	return cmp.Or(failed, err)
}

func start(plan *Plan, c child.Command) (*child.Local, error) {
	if err := plan.mount(); err != nil {
		return nil, err
	}
	for _, folder := range append(plan.Needed, plan.Directory) {
		if slices.Contains(plan.Emptied, folder) || os.Chdir(folder) != nil {
			return nil, fmt.Errorf("the command needs %s, which is hidden from it; use another working directory or TMPDIR", folder)
		}
	}
	if err := confine(); err != nil {
		return nil, err
	}
	for _, variable := range c.Env {
		if path, ok := strings.CutPrefix(variable, "PATH="); ok {
			_ = os.Setenv("PATH", path)
		}
	}
	return child.StartLocal(c)
}
