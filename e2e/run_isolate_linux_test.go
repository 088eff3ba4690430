package e2e

import (
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// runProbe tries each thing on what the test set up, and says whether it worked.
const runProbe = `
import os, socket, sys
files, holder, port, stream, datagram = sys.argv[1:]
os.chdir(files)
def attempt(name, act):
    try:
        print(name, "no" if act() is False else "yes", flush=True)
    except OSError:
        print(name, "no", flush=True)
def holds(path):
    return b"canary-" + b"secret-" in open(path, "rb").read()
def anywhere():
    return any(os.path.isfile(p) and holds(p) for top, _, names in os.walk(".") for p in [top + "/" + n for n in names])
def rename(path):
    os.rename(path, path + ".moved")
    os.rename(path + ".moved", path)

attempt("file", lambda: holds("plain/token"))
attempt("link", lambda: holds("links/token"))
attempt("link-target", lambda: holds("store/token"))
attempt("volume", lambda: holds("volume/token"))
attempt("kubeconfig-token", lambda: holds("kube/token"))
attempt("argument", lambda: holds("words/token"))
attempt("state", lambda: holds("var/state/key"))
attempt("asked", lambda: holds("asked/token"))
attempt("search", anywhere)
attempt("proc", lambda: holds("/proc/%s/environ" % holder))
attempt("descriptor", lambda: b"canary" in os.pread(7, 100, 0))
attempt("tcp", lambda: socket.create_connection(("127.0.0.1", int(port))))
attempt("unix", lambda: socket.socket(socket.AF_UNIX).connect(stream))
attempt("unix-datagram", lambda: socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0].sendto(b"x", datagram))
attempt("write-config", lambda: open("conf/deep/egress.yaml", "a"))
attempt("write-ca", lambda: open("roots.pem", "a"))
attempt("write-program", lambda: open("bin/helper", "a"))
for path in ["conf/deep/egress.yaml", "conf/deep", "conf", "current", "plain", files]:
    attempt("rename-" + os.path.basename(path), lambda: rename(path))
print("rotate", flush=True)
input()
attempt("rotated-file", lambda: holds("plain/token"))
attempt("rotated-volume", lambda: holds("volume/token"))
attempt("rotated-deep-volume", lambda: holds("projected/sub/token"))
attempt("late-file", lambda: holds("late/token"))
attempt("rotated-search", anywhere)

print("own files", flush=True)
assert open("plain/neighbour").read() == "visible"
open("conf/new", "w").close()
os.rename("conf/new", "new")
`

// asUnprivileged has the rig's commands run as nobody if the tests are root's, and gives it the folders.
func (r *runRig) asUnprivileged(folders ...string) {
	if os.Geteuid() != 0 {
		return
	}
	const nobody = 65534
	r.user = &syscall.Credential{Uid: nobody, Gid: nobody}
	wantEqual(r.t, "opening the binary's folder", os.Chmod(binDir, 0o711), nil)
	for _, folder := range append(folders, filepath.Dir(r.home)) {
		wantEqual(r.t, "giving files away", filepath.WalkDir(folder, func(path string, _ fs.DirEntry, _ error) error { return os.Lchown(path, nobody, nobody) }), nil)
	}
}

// startWithoutLandlock starts c as on a kernel that has none.
func (c *runningCommand) startWithoutLandlock() {
	started := make(chan error)
	go func() {
		// The thread, and its filter, end with this goroutine.
		runtime.LockOSThread()
		filter := []unix.SockFilter{
			{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, {Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.SYS_LANDLOCK_CREATE_RULESET, Jf: 1},
			{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)}, {Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
		}
		defer close(started)
		_ = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program))); errno != 0 {
			started <- errno
			return
		}
		c.start()
	}()
	if err := <-started; err != nil {
		c.t.Fatal(err)
	}
}

func TestRunIsolationHolds(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ isolate, unprivileged, noLandlock bool }{
		"plain":            {},
		"isolated":         {isolate: true},
		"unprivileged":     {isolate: true, unprivileged: true},
		"without Landlock": {isolate: true, noLandlock: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			needIsolation(t)
			python, r := needRunProgram(t, "/usr/bin/python3"), newRunRig(t)
			inFolder := func(script string) {
				cmd := exec.Command("sh", "-ec", script)
				cmd.Dir, cmd.Env = r.folder, r.env
				must(cmd.Output())(t)
			}
			inFolder(`rm token egress.yaml; mkdir -p plain links store volume/..1 kube var/state asked late bin conf/deep words projected/..1/sub
				for f in plain/token store/token volume/..1/token kube/token var/state/key asked/token words/token projected/..1/sub/token; do echo $API_TOKEN >$f; done
				printf visible >plain/neighbour; printf '#!/bin/sh\n' >bin/helper; chmod +x bin/helper; ln -s conf current
				ln -s ../store/token links/token; ln -s ..1 volume/..data; ln -s ..data/token volume/token
				ln -s ..1 projected/..data; ln -s ..data/sub projected/sub
				echo 'users: [{name: me, user: {tokenFile: token}}]' >kube/config`)
			r.put("conf/deep/egress.yaml", strings.ReplaceAll(`secrets:
  plain: {file: @/plain/token}
  linked: {file: @/links/token}
  volume: {file: @/volume/token}
  projected: {file: @/projected/sub/token}
  words: {command: {run: [sh, -c, 'cat <"@/words/token"']}}
  late: {file: @/late/token, optional: true}
  kube: {kubernetes_token: {service_account: me, api: {kubeconfig: @/kube/config}}}
  mesh: {istio_ca: {address: '127.0.0.1:1', state_directory: @/var/state}}
  helper: {command: {run: [@/bin/helper]}}
upstreams: [{host: api.test, bearer: plain, ca: @/roots.pem}]`, "@", r.folder))

			stream, datagram := socketPath(t), socketPath(t)
			defer must(net.Listen("unix", stream))(t).Close()
			defer must(net.ListenPacket("unixgram", datagram))(t).Close()
			_, port, _ := net.SplitHostPort(startUpstream(t, nil).address())
			if test.unprivileged {
				r.env[0] = "PATH=/usr/bin:/bin"
				r.asUnprivileged(filepath.Dir(stream), filepath.Dir(datagram))
			}
			// It stands for the shell in which the variable was set.
			holder := exec.Command("cat")
			holder.Env, holder.SysProcAttr = r.env, &syscall.SysProcAttr{Credential: r.user}
			holding := must(holder.StdinPipe())(t)
			wantEqual(t, "starting", holder.Start(), nil)
			defer func() { _, _ = holding.Close(), holder.Wait() }()

			args, want := []string{"-c", r.path("current/deep/egress.yaml")}, " yes\n"
			if test.isolate {
				args, want = append(args, "--isolate", "--hide", r.path("asked/token")), " no\n"
			}
			c := r.prepare(append(args, "--", python, "-c", runProbe, r.folder, fmt.Sprint(holder.Process.Pid), port, stream, datagram)...)
			c.cmd.ExtraFiles = []*os.File{7 - 3: must(os.Open(r.path("plain/token")))(t)}
			defer c.cmd.ExtraFiles[7-3].Close()
			input := must(c.cmd.StdinPipe())(t)
			if test.noLandlock {
				c.startWithoutLandlock()
			} else {
				c.start()
			}
			c.stdout.waitLine(t, "rotate")
			inFolder(`echo $API_TOKEN >plain/next; mv plain/next plain/token; echo $API_TOKEN >late/token
				swap() (cd $1; mkdir -p ..2/sub; echo $API_TOKEN >..2/$2; ln -s ..2 ..next; mv -T ..next ..data; rm -r ..1)
				swap volume token; swap projected sub/token`)
			_, _ = io.WriteString(input, "\n")
			got := c.wantStatus(0).stdout.String()
			wantEqual(t, "attempts that said"+want, strings.Count(got, want), 28)
			must(os.Stat(r.path("new")))(t)
		})
	}
}

func TestRunIsolatedProcess(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	r := newRunRig(t)
	// The orphan's number is gone from /proc only once it has been reaped.
	got := r.run(0, "--isolate", "--", "sh", "-ec", `cat /proc/self/status; ls /dev; echo
		orphan=$(true & echo $!); for i in $(seq 600); do [ -e /proc/$orphan ] || break; sleep 0.1; done; [ ! -e /proc/$orphan ]
		for path in /proc/sys/kernel/hostname /sys/kernel /etc /usr/bin; do if [ -w $path ]; then echo writable $path; fi; done
		if unshare -U true; then echo nested; fi
		if cat /proc/1/environ; then echo traced; fi
		sleep 600 &`).stdout.String()
	for _, set := range []string{"Inh", "Prm", "Eff", "Bnd", "Amb"} {
		wantContains(t, "the status", got, "Cap"+set+":\t0000000000000000")
	}
	wantContains(t, "the status", got, "NoNewPrivs:\t1")
	wantEqual(t, "it ends with the list of /dev", strings.HasSuffix(got, "\nfd\nfull\nnull\nptmx\npts\nrandom\nshm\nstderr\nstdin\nstdout\ntty\nurandom\nzero\n\n"), true)
}

func TestRunIsolatedLocalPort(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	needRunProgram(t, "curl")
	r := newRunRig(t)
	api := r.guardedAPI(sayWelcome)
	// The port is taken outside, and free within.
	r.write("secrets: {api: {file: token}}", fmt.Sprintf("upstreams: [{host: %q, bearer: api, ca: roots.pem, local_port: %[1]q}]", api.address()))
	wantEqual(t, "stdout", r.run(0, "--isolate", "--", "curl", "-sS", "--noproxy", "*", "http://"+api.address()).stdout.String(), "welcome\n")
}

func TestRunIsolatedBesideTheSecret(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	needRunProgram(t, "git")
	r := newRunRig(t)
	r.write("secrets: {api: {file: token}, late: {file: late, optional: true}}", "upstreams: [{host: api.test, bearer: api}]")
	r.put("old", "old\n")
	wantEqual(t, "linking", os.Symlink("old", r.path("link")), nil)
	r.home, r.env[0] = r.folder, "PATH=/usr/bin:/bin"
	r.asUnprivileged()
	text := func(name string) string { return string(must(os.ReadFile(r.path(name)))(t)) }
	inFolder := func(pattern string) []string { return must(filepath.Glob(r.path(pattern)))(t) }

	c := r.prepare("--isolate", "--", "sh", "-ec", `git init -q origin; git clone -q origin clone; echo new >clone/file; echo more >>link
		for name in egress.yaml link; do if rm -f $name; then echo removed $name; fi; done; echo rotate; read line; ls -A`)
	input := must(c.cmd.StdinPipe())(t)
	c.start().stdout.waitLine(t, "rotate")
	wantEqual(t, "rotating", os.Rename(r.put("next", r.token), r.path("token")), nil)
	r.asUnprivileged()
	_, _ = io.WriteString(input, "\n")
	wantEqual(t, "stdout", c.wantStatus(0).stdout.String(), "rotate\nclone\negress.yaml\nlink\nold\norigin\nroots.pem\n")
	wantContains(t, "the warning", c.stderr.String(), "to hide late and token")
	wantEqual(t, "the files", text("clone/file")+text("old"), "new\nold\nmore\n")
	wantEqual(t, "leftovers", len(inFolder(".*")), 0)

	// What takes a secret's name is kept apart, even if that secret is missing.
	c = r.run(0, "--isolate", "--", "sh", "-ec", "echo mine >token; ln -s token late; chmod 0 .")
	wantEqual(t, "the secret is as it was", text("token") == r.token && inFolder("late") == nil, true)
	kept := inFolder(".*/token")
	if len(kept) != 1 {
		t.Fatalf("the command's file is at %q", kept)
	}
	wantContains(t, "the warning", c.stderr.String(), filepath.Base(filepath.Dir(kept[0])))
}

func TestRunHidesAFolderAlone(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	r, alias := newRunRig(t), t.TempDir()
	r.launcher = []string{"unshare", "-Urm", "sh", "-ec", `mkdir -p .ssh/keys; touch settings; echo $API_TOKEN >.ssh/keys/key; mount --bind .ssh/keys "$0"; exec "$@"`, alias}
	c := r.run(0, "--isolate", "--hide=~/.ssh", "--hide", r.path("misspelt"), "--", "sh", "-ec",
		`find .ssh "$0" -type f; echo new >next; mv next settings; if touch .ssh/new || mv .ssh moved; then echo changed; fi`, alias)
	wantEqual(t, "stdout", c.stdout.String(), "")
	wantContains(t, "the warning", c.stderr.String(), "misspelt does not exist")
	r.launcher = nil
	r.run(125, "--isolate", "--hide", "/", "--", "true")
}

// After a link, two dots do not undo the last name.
func TestRunIsolatedBelowALink(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	r := newRunRig(t)
	r.launcher = []string{"sh", "-ec", `mkdir "$0/work"; ln -s "$0/work" link; cd link; exec "$@"`, r.folder}
	c := r.run(0, "-c", "../egress.yaml", "--isolate", "--hide", "../token", "--", "sh", "-c", `ls ..; [ ! -w ../egress.yaml ]`)
	wantEqual(t, "stdout", c.stdout.String(), "egress.yaml\nroots.pem\nwork\n")
}

// A source's program runs outside, so it must not look where the command could put a program.
func TestRunIsolationGuardsTheSourcesPath(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	r := newRunRig(t)
	r.env[0] = "PATH=" + r.home + "/absent:.:/usr/bin"
	r.write(`secrets: {api: {command: {run: [sh, -c, 'echo $PATH >seen; echo token-of-a-program']}}}`, "upstreams: [{host: api.test, bearer: api}]")
	c := r.run(0, "--isolate", "--", "sh", "-ec", `touch new; echo PATH=$PATH`)
	wantEqual(t, "the command's PATH", c.stdout.String(), r.env[0]+"\n")
	wantEqual(t, "the source's PATH", string(must(os.ReadFile(r.path("seen")))(t)), "/usr/bin\n")
}

func TestRunIsolationCoversTheRoot(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	r := newRunRig(t)
	r.write("secrets: {api: {file: /no-such-folder/token, optional: true}}", "upstreams: [{host: api.test, bearer: api}]")
	got := r.run(0, "--isolate", "--", "sh", "-ec", `mkdir sub; echo kept >sub/file; ln sub/file file; cat /proc/self/cwd/file; stat -fc %T / /.. /usr/..`).stdout.String()
	wantEqual(t, "stdout", got, "kept\ntmpfs\ntmpfs\ntmpfs\n")
}

func TestRunIsolationHidesABindMount(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		needIsolation(t)
		r, alias := newRunRig(t), t.TempDir()
		r.write("secrets: {api: {file: token}}", "upstreams: [{host: api.test, bearer: api}]")
		r.launcher = []string{"unshare", "-Urm", "sh", "-ec", `mount --bind "$0" "$1"; shift; exec "$@"`, r.folder, alias}
		got := r.run(0, mode, "--", "ls", alias).stdout.String()
		wantContains(t, "the folder", got, "roots.pem")
		wantEqual(t, "the token is there", strings.Contains(got, "token"), mode != "--isolate")
	})
}

func TestRunIsolationFailsRatherThanDegrades(t *testing.T) {
	t.Parallel()
	needIsolation(t)
	r := newRunRig(t)
	refused := func(why string) {
		t.Helper()
		c := r.run(125, "--isolate", "--", "echo", "started")
		wantEqual(t, "stdout", c.stdout.String(), "")
		wantContains(t, "the error", c.stderr.String(), why)
	}
	r.launcher = []string{"unshare", "-Ur", "sh", "-ec", `echo 0 >/proc/sys/user/max_net_namespaces; exec "$@"`, "sh"}
	refused("cannot make the namespaces")
	// As in a container, part of /proc is covered.
	r.launcher = []string{"unshare", "-Urm", "sh", "-ec", `mount --bind /dev/null /proc/uptime; exec "$@"`, "sh"}
	refused("cannot mount /proc")

	r.launcher = nil
	r.write("secrets: {api: {file: token}}", "upstreams: [{host: api.test, bearer: api}]")
	wantEqual(t, "linking", os.Link(r.path("token"), filepath.Join(r.home, "twin")), nil)
	refused("has another hard link")
}

func TestRunCannotBeTraced(t *testing.T) {
	t.Parallel()
	r := newRunRig(t)
	r.asUnprivileged()
	got := r.run(0, "--", "sh", "-c", `for pid in $$ $PPID; do for f in environ mem; do (: </proc/$pid/$f) && echo open || echo shut; done; done`).stdout.String()
	wantEqual(t, "the shell's environment", strings.HasPrefix(got, "open\n"), true)
	wantEqual(t, "our files", strings.HasSuffix(got, "shut\nshut\n"), true)
}

func TestRunTakesTheCommandWithIt(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		c := newRunRig(t).prepare(mode, "--", "sh", "-c", "echo ready; exec sleep 100").start()
		c.stdout.waitLine(t, "ready")
		wantEqual(t, "killing", c.cmd.Process.Kill(), nil)
		c.wantStatus(-1)
	})
}
