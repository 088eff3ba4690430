//go:build unix

package e2e

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/mint"
)

// runRig is a short file, and a home for the commands that run under it.
type runRig struct {
	*egressFolder
	home, temporary string
	env             []string
	// user is nil for the tests' own.
	user *syscall.Credential
	// launcher is put before the binary.
	launcher []string
}

func newRunRig(t *testing.T) *runRig {
	r := &runRig{egressFolder: newEgressFolder(t), home: t.TempDir(), temporary: t.TempDir()}
	r.env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + r.home, "TMPDIR=" + r.temporary, "GORACE=atexit_sleep_ms=0", "API_TOKEN=" + r.token}
	r.write("secrets: {api: {env: API_TOKEN}}", "upstreams: [{host: api.test, bearer: api}]")
	return r
}

func (r *runRig) write(lines ...string) { r.put("egress.yaml", strings.Join(lines, "\n")+"\n") }

// putCA writes a certificate with its key.
func (r *runRig) putCA(name string) {
	ca := must(mint.NewCA([]string{"*"}, nil))(r.t)
	r.put(name, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.Leaf.Raw}))+
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(ca.PrivateKey))(r.t)})))
}

// guardedAPI demands the token, and echoes it in a header.
func (r *runRig) guardedAPI(handler http.HandlerFunc) *upstream {
	return startTLSUpstream(r.t, serverTLS(r.apiLeaf("api.test"), nil), func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") != "Bearer "+r.token {
			http.Error(w, "no token", http.StatusForbidden)
			return
		}
		w.Header().Set("X-Seen", r.token)
		handler(w, req)
	})
}

// listAPI makes a guarded API the file's one entry, and returns its URL.
func (r *runRig) listAPI(handler http.HandlerFunc) (*upstream, string) {
	api := r.guardedAPI(handler)
	r.write("secrets: {api: {env: API_TOKEN}}", fmt.Sprintf("upstreams: [{host: %q, bearer: api, ca: roots.pem}]", api.address()))
	return api, api.URL
}

func sayWelcome(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "welcome\n") }

// runningCommand is sendling run, in a session of its own.
type runningCommand struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

func (r *runRig) prepare(args ...string) *runningCommand {
	c := &runningCommand{t: r.t, exited: make(chan struct{})}
	c.cmd = sendling(r.t, append([]string{"run", "-c", r.path("egress.yaml")}, args...)...)
	if r.launcher != nil {
		c.cmd = exec.Command(r.launcher[0], append(r.launcher[1:len(r.launcher):len(r.launcher)], c.cmd.Args...)...)
	}
	c.cmd.Dir, c.cmd.Env, c.cmd.Stdout, c.cmd.Stderr = r.home, r.env, &c.stdout, &c.stderr
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: r.user}
	return c
}

func (c *runningCommand) start() *runningCommand {
	c.t.Helper()
	if err := c.cmd.Start(); err != nil {
		c.t.Fatal(err)
	}
	go func() {
		_ = c.cmd.Wait()
		close(c.exited)
	}()
	c.t.Cleanup(func() {
		_ = c.cmd.Process.Kill()
		if c.t.Failed() {
			c.t.Logf("%q wrote:\n%s\nand to stderr:\n%s", c.cmd.Args, &c.stdout, &c.stderr)
		}
	})
	return c
}

// wantStatus waits until nothing holds the command's output open, and looks for secrets in it.
func (c *runningCommand) wantStatus(status int) *runningCommand {
	c.t.Helper()
	receive(c.t, "the command's end", c.exited)
	wantEqual(c.t, "exit status", c.cmd.ProcessState.ExitCode(), status)
	wantNoSecret(c.t, "the output", c.stdout.String()+c.stderr.String())
	return c
}

func (r *runRig) run(status int, args ...string) *runningCommand {
	r.t.Helper()
	return r.prepare(args...).start().wantStatus(status)
}

// needRunProgram returns a program's path, or skips the test.
func needRunProgram(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") != "" {
		t.Fatalf("this test needs %s: %v", name, err)
	} else if err != nil {
		t.Skipf("this test needs %s: %v", name, err)
	}
	return path
}

// inBothRunModes gives test the flag that chooses the mode.
func inBothRunModes(t *testing.T, test func(t *testing.T, mode string)) {
	t.Parallel()
	for name, mode := range map[string]string{"plain": "--isolate=false", "isolated": "--isolate"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if mode == "--isolate" {
				needIsolation(t)
			}
			test(t, mode)
		})
	}
}

// needIsolation asks util-linux, so that a fault of ours cannot pass for the system's.
func needIsolation(t *testing.T) {
	t.Helper()
	output, err := exec.Command(needRunProgram(t, "unshare"), "-Urnpf", "--mount-proc", "true").CombinedOutput()
	if err != nil && os.Getenv("CI") != "" {
		t.Fatalf("this test needs unprivileged user namespaces: %v\n%s", err, output)
	} else if err != nil {
		t.Skipf("this test needs unprivileged user namespaces: %v\n%s", err, output)
	}
}

// startRunParent is a parent proxy that leads every name to target, so that none is looked up.
func startRunParent(t *testing.T, target string) string {
	parent := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		far, err := net.Dial("tcp", target)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(far, buffered)
			_ = far.Close()
		}()
		_, _ = io.Copy(near, far)
	}))
	t.Cleanup(parent.Close)
	return parent.Listener.Addr().String()
}

func TestRunEnvironment(t *testing.T) {
	t.Parallel()
	r := newRunRig(t)
	own := newCA(t, "the user's own")
	r.env = append(r.env, "COPY="+r.token, "URL=https://me:"+r.token+"@api.test/", "NESTED="+newSecret(), "SWAPPED="+newSecret(), "OF_FILE="+r.token+"-file",
		"IDENTITY_ENDPOINT=http://"+closedAddress(t), "IDENTITY_HEADER="+newSecret(), "KEPT=as it was",
		"NO_PROXY=api.test", "No_Proxy=*", "REQUESTS_CA_BUNDLE="+r.put("own.pem", string(own.PEM())))
	r.put("token", r.token+"-file\n")
	r.write("secrets:", "  api: {env: API_TOKEN}", "  swapped: {env: SWAPPED}", "  filed: {file: token}", "  cloud: {azure: {resource: r}}",
		fmt.Sprintf("  minted: {oauth2: {url: 'http://%s', client: {id: me, secret: {env: NESTED}}}}", closedAddress(t)),
		"upstreams:", "- {host: api.test, bearer: api}", "- {host: 'localhost:1', placeholder: [{secret: swapped, header: x-key, text: sk-fake}]}")
	c := r.run(0, "--", "sh", "-c", `env; cat "$SSL_CERT_FILE"; echo "$0"`, "Bearer "+r.token)
	got := "\n" + c.stdout.String()
	for _, line := range []string{
		"API_TOKEN=sendling-placeholder-api", "COPY=sendling-placeholder-api", "URL=https://me:sendling-placeholder-api@api.test/",
		"NESTED=sendling-placeholder-minted", "IDENTITY_HEADER=sendling-placeholder-cloud", "SWAPPED=sk-fake", "OF_FILE=sendling-placeholder-filed",
		"KEPT=as it was", "NO_PROXY=127.0.0.1,::1", "no_proxy=127.0.0.1,::1", "NODE_USE_ENV_PROXY=1", "Bearer sendling-placeholder-api",
	} {
		wantContains(t, "the environment", got, "\n"+line+"\n")
	}
	wantContains(t, "the bundle", got, string(own.PEM()))
	if system, err := os.ReadFile("/etc/ssl/certs/ca-certificates.crt"); err == nil {
		first, _ := pem.Decode(system)
		wantContains(t, "the bundle", got, string(pem.EncodeToMemory(first)))
	}
	wantEqual(t, "proxy variables", len(regexp.MustCompile(`(?mi)^(https?|all)_proxy=http://sendling-run:\w+@127\.0\.0\.1:\d+$`).FindAllString(got, -1)), 6)
	wantEqual(t, "leftovers", strings.Contains(got, "No_Proxy") || strings.Contains(got, "SENDLING_RUN"), false)
	wantEqual(t, "temporary files", len(must(os.ReadDir(r.temporary))(t)), 0)
	wantContains(t, "the warnings", c.stderr.String(), `secret "filed": it can read `+r.path("token"), `secret "minted": it can read $NESTED`,
		`secret "cloud"`, "a link to another secret", "argument 3 holds a secret")
}

func TestRunMasksEveryKindOfSource(t *testing.T) {
	t.Parallel()
	r := newRunRig(t)
	owners := map[string]string{"OF_SDS": "pushed", "OF_HBONE": "peer", "OF_PARENT": "parent", "OF_HEADER": "asked", "IN_SCRIPT": "script", "BY_NAME": "printed", "RENAMED": "alias"}
	for name := range owners {
		r.env = append(r.env, name+"="+newSecret())
	}
	r.env = append(r.env, "COPY="+r.token+"-header", "USER=somebody")
	r.put("header", r.token+"-header")
	r.putCA("peer.pem")
	r.write("secrets:", "  api: {env: API_TOKEN}", "  pushed: {sds: {address: 'unix:///absent', token: {first_of: {sources: [{env: OF_SDS}]}}}}",
		"  peer: {env: OF_HBONE}", "  parent: {env: OF_PARENT}", "  original: {env: RENAMED}", "  alias: {from: original}",
		"  asked: {url: {url: 'https://127.0.0.1:1', secret_headers: {ca: {env: OF_HEADER}, cert: {file: header}}}}",
		`  script: {command: {run: [sh, -c, 'cd $HOME; echo "$USER:${IN_SCRIPT}"']}}`, "  printed: {command: {run: [printenv, BY_NAME]}}",
		"proxy: {address: '127.0.0.1:1', user: me, password: parent}", "upstreams:", "- {host: api.test, placeholder: [{secret: alias, header: x-key}]}",
		"- {host: mesh.test, hbone: {peer: '127.0.0.1:1', client_cert: {cert: peer.pem}, ca: roots.pem, identity: ['spiffe://test/peer'], bearer: peer}}")
	got := r.run(0, "--", "env").stdout.String()
	for name, owner := range owners {
		wantContains(t, "the environment", got, name+"=sendling-placeholder-"+owner+"\n")
	}
	wantContains(t, "the environment", got, "HOME="+r.home+"\n", "USER=somebody\n", "COPY=sendling-placeholder-asked\n")
}

// A shell goes on with its script unless the interrupt has ended the command.
func TestRunEndsByAnInterrupt(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		r := newRunRig(t)
		r.run(130, mode, "--", "sh", "-c", "exit 130")
		c := r.run(-1, mode, "--", "sh", "-c", "kill -INT $$")
		wantEqual(t, "the signal", c.cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(), syscall.SIGINT)
		wantEqual(t, "temporary files", len(must(os.ReadDir(r.temporary))(t)), 0)
	})
}

func TestRunKeepsTheCommandsTextInert(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	r := newRunRig(t)
	plain := startUpstream(t, nil)
	r.write(fmt.Sprintf("proxy: {address: %q}", startRunParent(t, plain.address())), "upstreams: [{host: api.test, allow: [GET /open]}]")
	const script = `curl -s --http2 --request-target "$0" https://api.test; for target; do curl -s --request-target "$target" http://new.test; done`
	const path = "/\u009b2J\u202e\U000e0001"
	for _, flag := range []string{"--audit=off", "--audit=stderr"} {
		c := r.run(0, flag, "--learn", "--", "sh", "-c", script, path, "http://*.test/", "http://*/", "http://new.test/")
		wantEqual(t, "control characters", strings.ContainsAny(c.stderr.String(), "\u009b\u202e\U000e0001"), false)
		_, learned, _ := strings.Cut(c.stderr.String(), "\nupstreams:\n")
		wantEqual(t, "the entries", learned, "  - host: \"new.test:80\"\n")
		wantContains(t, "the refusal", c.stderr.String(), `/\u009b2J\u202e`)
	}
}

func TestRunExitStatus(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		r := newRunRig(t)
		r.run(42, mode, "--", "sh", "-c", "exit 42")
		r.run(128+9, mode, "--", "sh", "-c", "kill -KILL $$")
		wantContains(t, "the error", r.run(127, mode, "--", "no-such-program").stderr.String(), `cannot run "no-such-program"`)
		r.run(126, mode, "--", r.path("roots.pem"))
		r.run(125, mode, "--no-such-flag", "--", "true")
		r.run(125, mode)
		wantEqual(t, "temporary files", len(must(os.ReadDir(r.temporary))(t)), 0)
	})
}

func TestRunDoesNotStartTheCommand(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ file, want string }{
		"a bootstrap":        {"static_resources: {}", "is not a short file"},
		"a missing file":     {"secrets: {api: {file: absent}}\nupstreams: [{host: api.test, bearer: api}]", `for lack of secret "api"`},
		"a missing variable": {"secrets: {api: {env: ABSENT}}\nupstreams: [{host: api.test, bearer: api}]", "egress.yaml:1"},
		"no alternative":     {"secrets: {api: {first_of: {sources: [{env: ABSENT}, {file: absent}]}}}\nupstreams: [{host: api.test, bearer: api}]", "$ABSENT is not set"},
		"a misspelt secret":  {"secrets: {github: {env: API_TOKEN}}\nupstreams: [{host: api.test, bearer: githib}]", `did you mean "github"`},
		"a failing source":   {"secrets: {api: {command: {run: ['false']}}}\nupstreams: [{host: api.test, bearer: api}]", "exit status 1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRunRig(t)
			r.write(test.file)
			c := r.run(125, "-l", "off", "--", "echo", "started")
			wantEqual(t, "stdout", c.stdout.String(), "")
			wantContains(t, "the error", c.stderr.String(), test.want)
		})
	}
}

func TestRunWaitsForASlowSecret(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	r, release := newRunRig(t), make(chan struct{})
	issuer := startUpstream(t, func(w http.ResponseWriter, req *http.Request) {
		select {
		case <-release:
			_, _ = io.WriteString(w, r.token)
		case <-req.Context().Done():
		}
	})
	api := r.guardedAPI(sayWelcome)
	r.write(fmt.Sprintf("secrets: {api: {url: {url: %q}}}", issuer.URL), fmt.Sprintf("upstreams: [{host: %q, bearer: api, ca: roots.pem}]", api.address()))
	c, given := r.prepare("--", "curl", "-sS", api.URL).start(), r.prepare("--", "true").start()
	given.stderr.waitLine(t, "waiting for", `"api"`)
	wantEqual(t, "signalling", given.cmd.Process.Signal(syscall.SIGTERM), nil)
	given.wantStatus(128 + 15)
	c.stderr.waitLine(t, "waiting for", `"api"`)
	close(release)
	wantEqual(t, "stdout", c.wantStatus(0).stdout.String(), "welcome\n")
}

func TestRunPassesSignalsOn(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		r := newRunRig(t)
		c := r.prepare(mode, "--", "sh", "-c", `for s in HUP INT USR1; do trap "echo got $s" $s; done; trap 'exit 7' TERM; echo ready
			i=0; while [ $((i += 1)) -lt 1200 ]; do sleep 0.1; done`)
		c.start().stdout.waitLine(t, "ready")
		for name, signal := range map[string]syscall.Signal{"HUP": syscall.SIGHUP, "INT": syscall.SIGINT, "USR1": syscall.SIGUSR1} {
			// To the whole group, which the command must not hear twice.
			wantEqual(t, "signalling", syscall.Kill(-c.cmd.Process.Pid, signal), nil)
			c.stdout.waitLine(t, "got "+name)
		}
		wantEqual(t, "signalling", c.cmd.Process.Signal(syscall.SIGTERM), nil)
		wantEqual(t, "signals", strings.Count(c.wantStatus(7).stdout.String(), "got"), 3)
	})
}

func TestRunRefusalsAndAudit(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	r, unlisted := newRunRig(t), closedAddress(t)
	api := r.guardedAPI(sayWelcome)
	r.write("secrets: {api: {env: API_TOKEN}}", "audit: stdout", fmt.Sprintf("upstreams: [{host: %q, bearer: api, ca: roots.pem, allow: [GET /open]}]", api.address()))
	// The file is read once, so what the command adds to it allows nothing.
	script := `echo "upstreams: [{host: '$2'}]" >"$3"; curl -s "$1/open"; curl -so /dev/null "$1/shut"; curl -s "https://$2"
		curl -s -w '%{http_connect}\n' -x "${https_proxy#*@}" "$1/open"; true`
	log := filepath.Join(t.TempDir(), "audit")
	c := r.run(0, "--audit", log, "--", "sh", "-c", script, "sh", api.URL, unlisted, r.path("egress.yaml"))
	wantEqual(t, "stdout", c.stdout.String(), "welcome\n407\n")
	c.stderr.waitLine(t, "sendling: refused GET "+api.address()+"/shut", "fix: ", "GET /shut")
	c.stderr.waitLine(t, "sendling: refused CONNECT "+unlisted, "fix: add upstreams: [{host: ")
	var decisions []string
	for text := range strings.Lines(string(must(os.ReadFile(log))(t))) {
		line, _ := audit.Parse([]byte(text))
		decisions = append(decisions, fmt.Sprint(line.Caller, " ", line.Decision, " ", line.Reason, line.Credentials))
	}
	wantContains(t, "the audit", strings.Join(decisions, "\n"), "sendling-run allow [api]", "deny request_not_allowed", "deny host_not_listed", "deny unauthenticated")

	r.write("audit: stdout", "upstreams: [{host: '127.0.0.1:1'}]")
	c = r.run(56, "--", "curl", "-s", "https://"+unlisted)
	wantEqual(t, "stdout", c.stdout.String(), "")
	wantContains(t, "stderr", c.stderr.String(), `"decision":"deny"`)
}

func TestRunAsACaller(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	r := newRunRig(t)
	api := r.guardedAPI(sayWelcome)
	r.write("secrets: {api: {env: API_TOKEN}, unset: {env: UNSET}}", "callers: {ci: {password: unset}, bot: {password: unset}}", "upstreams:",
		fmt.Sprintf("- {host: %q, bearer: api, ca: roots.pem, callers: [ci]}", api.address()), "- {host: api.test, bearer: unset, callers: [bot]}")
	wantEqual(t, "as ci", r.run(0, "--caller", "ci", "--", "curl", "-sS", api.URL).stdout.String(), "welcome\n")
	r.run(56, "--", "curl", "-sS", api.URL)
	wantContains(t, "the error", r.run(125, "--caller", "cj", "--", "true").stderr.String(), "bot, ci")
	wantEqual(t, "requests", len(api.seen()), 1)
}

func TestRunAdminPort(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	r := newRunRig(t)
	_, url := r.listAPI(sayWelcome)
	c := r.prepare("--admin", "-l", "trace", "--", "sh", "-c", `curl -sS "$0"; echo "$https_proxy"; read line`, url)
	input := must(c.cmd.StdinPipe())(t)
	password := regexp.MustCompile(`run:(\w+)@`).FindStringSubmatch(c.start().stdout.waitLine(t, "sendling-run:", "\n"))[1]
	_, admin, _ := strings.Cut(strings.TrimSpace(c.stderr.waitLine(t, "the admin port is")), "is http://")
	for _, page := range []string{"/", "/config_dump", "/stats", "/clusters", "/certs", "/server_info", "/listeners"} {
		got := newClient(t, admin, h1, nil).get(page)
		wantEqual(t, page, got.status, http.StatusOK)
		wantNoSecret(t, page, got.body)
		wantEqual(t, "the password in "+page, strings.Contains(got.body, password), false)
	}
	_, _ = io.WriteString(input, "\n")
	wantEqual(t, "the password in the log", strings.Contains(c.wantStatus(0).stderr.String(), password), false)

	// An address that is taken shows whether the file's is bound.
	r.write("upstreams: [{host: api.test}]", "admin: "+strings.TrimPrefix(url, "https://"), "listen: "+strings.TrimPrefix(url, "https://"))
	r.run(0, "--", "true")
	r.run(125, "--admin", "--", "true")
}

func TestRunWithTheUsersCA(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	r := newRunRig(t)
	api := r.guardedAPI(sayWelcome)
	r.putCA("ca.pem")
	r.write("secrets: {api: {env: API_TOKEN}}", "intercept: {ca: {cert: ca.pem}}", fmt.Sprintf("upstreams: [{host: %q, bearer: api, ca: roots.pem}]", api.address()))
	c := r.run(0, "--", "sh", "-c", `curl -sS "$0" && ! grep PRIVATE "$SSL_CERT_FILE"`, api.URL)
	wantEqual(t, "stdout", c.stdout.String(), "welcome\n")
	wantContains(t, "the warnings", c.stderr.String(), "the key of intercept.ca: it can read "+r.path("ca.pem"))
}

func TestRunKeepsLoopbackDirect(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	wantEqual(t, "stdout", newRunRig(t).run(0, "--", "curl", "-sS", startUpstream(t, nil).URL).stdout.String(), "ok")
}

func TestRunLearns(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	r := newRunRig(t)
	api := startTLSUpstream(t, serverTLS(r.apiLeaf("api.test", "new.test"), nil), nil)
	r.env = append(r.env, "SSL_CERT_FILE="+r.path("roots.pem"))
	head := []string{"secrets: {api: {env: API_TOKEN}}", fmt.Sprintf("proxy: {address: %q}", startRunParent(t, api.address()))}
	listed := "  - {host: api.test, bearer: api, ca: roots.pem}"
	r.write(append(head, "upstreams:", listed)...)
	command := []string{"--", "curl", "-sS", "https://api.test", "https://new.test:8443", "https://new.test"}
	c := r.run(0, append([]string{"--learn"}, command...)...)
	wantEqual(t, "stdout", c.stdout.String(), "okokok")
	wantEqual(t, "the credential of an unlisted host", api.last(t).Header.Get("Authorization"), "")
	_, learned, _ := strings.Cut(c.stderr.String(), "\nupstreams:\n")
	wantEqual(t, "the entries", learned, "  - host: \"new.test\"\n  - host: \"new.test:8443\"\n")

	r.run(56, command...)
	r.write(append(head, "upstreams:", listed, learned)...)
	wantEqual(t, "stdout", r.run(0, command...).stdout.String(), "okokok")
}

func TestRunEventStream(t *testing.T) {
	t.Parallel()
	needRunProgram(t, "curl")
	// One gap is longer than Envoy's default route timeout.
	gaps := []time.Duration{0, 1, 1, 1, 2, 5, 10, 20, 20}
	r, seen := newRunRig(t), make(chan struct{}, len(gaps))
	_, url := r.listAPI(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for i, gap := range gaps {
			time.Sleep(gap * time.Second)
			fmt.Fprintf(w, "data: %d\n\n", i)
			_ = http.NewResponseController(w).Flush()
			select {
			case <-seen:
			case <-req.Context().Done():
				return
			}
		}
	})
	c := r.prepare("--", "curl", "-sSN", url).start()
	for i := range gaps {
		eventually(t, "the next event has come", func() bool { return strings.HasSuffix(c.stdout.String(), fmt.Sprintf("data: %d\n\n", i)) })
		seen <- struct{}{}
	}
	c.wantStatus(0)
}
