package e2e

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// runTerminal is an interactive shell on a pseudo-terminal, in which $RUN starts a command line.
type runTerminal struct {
	t      *testing.T
	master *os.File
	screen output
	// read is how much of the screen has been expected.
	read int
}

func (r *runRig) openTerminal(mode string) *runTerminal {
	t := r.t
	term := &runTerminal{t: t, master: must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))(t)}
	wantEqual(t, "unlocking", unix.IoctlSetPointerInt(int(term.master.Fd()), unix.TIOCSPTLCK, 0), nil)
	slave := must(os.OpenFile(fmt.Sprint("/dev/pts/", must(unix.IoctlGetUint32(int(term.master.Fd()), unix.TIOCGPTN))(t)), os.O_RDWR|unix.O_NOCTTY, 0))(t)
	defer slave.Close()
	r.launcher = []string{needRunProgram(t, "bash"), "-c", `RUN="$*" PS1='prompt> ' TERM=dumb exec bash --norc --noediting -i`, "bash"}
	c := r.prepare(mode, "--")
	c.cmd.Stdin, c.cmd.Stdout, c.cmd.Stderr, c.cmd.SysProcAttr.Setctty = slave, slave, slave, true
	c.start()
	go func() { _, _ = io.Copy(&term.screen, term.master) }()
	t.Cleanup(func() {
		_ = term.master.Close()
		if t.Failed() {
			t.Log(term.screen.String())
		}
	})
	term.exchange("stty -echo\n", "prompt> ", "prompt> ")
	return term
}

// exchange types keys, and returns what is shown up to the last of the texts.
func (term *runTerminal) exchange(keys string, texts ...string) string {
	term.t.Helper()
	from := term.read
	must(io.WriteString(term.master, keys))(term.t)
	for _, text := range texts {
		eventually(term.t, "the terminal shows "+text, func() bool { return strings.Contains(term.screen.String()[term.read:], text) })
		term.read += strings.Index(term.screen.String()[term.read:], text) + len(text)
	}
	return term.screen.String()[from:term.read]
}

// runTerminalProgram tells the terminal's signals from those that a process sent.
const runTerminalProgram = `
import fcntl, os, signal, sys, termios
awaited = [signal.SIGINT, signal.SIGWINCH]
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready on", os.ttyname(0), flush=True)
for line in iter(sys.stdin.readline, ""):
    if line == "await\n":
        print("awaiting", flush=True)
        info = signal.sigwaitinfo(awaited)
        print("signal", info.si_signo, "from", "a process" if info.si_code == 0 else "the terminal", flush=True)
    elif line == "suspend\n":
        os.kill(os.getpid(), signal.SIGTSTP)
    elif line == "type\n":
        try:
            fcntl.ioctl(0, termios.TIOCSTI, b"\n")
        except PermissionError:
            print("typing is forbidden", flush=True)
    else:
        print("pending", len(signal.sigpending()), "read", line, flush=True)
sys.exit(3)
`

func TestRunOnATerminal(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		r := newRunRig(t)
		term := r.openTerminal(mode)
		term.exchange(fmt.Sprintf("$RUN %s %s\n", needRunPython(t), r.put("program.py", runTerminalProgram)), "ready on /dev/")
		term.exchange("await\n", "awaiting")
		term.exchange("\x03", "signal 2 from the terminal")
		wantEqual(t, "resizing", unix.IoctlSetWinsize(int(term.master.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 30, Col: 90}), nil)
		term.exchange("await\n", "signal 28 from the terminal")

		// By now, a second SIGINT would be pending.
		term.exchange("\x1a", "Stopped", "prompt> ")
		term.exchange("fg\none\n", "pending 0 read one")
		term.exchange("suspend\n", "Stopped", "prompt> ")
		term.exchange("fg\ntwo\n", "pending 0 read two")
		if mode == "--isolate" {
			term.exchange("type\n", "typing is forbidden")
		}
		term.exchange("\x04", "prompt> ")
		term.exchange("echo status $?\n", "status 3")

		term.exchange("$RUN sh -c 'echo sleeping; exec sleep 100'\n", "sleeping")
		term.exchange("\x03", "prompt> ")
		term.exchange("echo status $?\n", "status 130")

		// A shell within takes the terminal, and a script around it needs that back.
		term.exchange(`RUN=$RUN sh -c 'PS1="inner> " $RUN bash --norc --noediting -i; echo back; read line; echo "then $line"'`+"\n", "inner> ")
		term.exchange("exit\n", "back")
		term.exchange("three\n", "then three")
	})
}
