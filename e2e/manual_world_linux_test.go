package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sendling/sendling/internal/devca"
)

// manualHosts are the names in the manual that get traffic. In a manualWorld they lead to its mock.
var manualHosts = []string{
	"api.github.com", "github.com", "raw.githubusercontent.com", "billing.internal",
	"billing.example.com", "ci.example.com", "login.example.com", "www.example.com",
}

// manualAddress is reserved for documentation, and passes the address guard as a public one does.
const manualAddress = "192.0.2.1"

// manualWorld is a machine with no way out, on which the manual's hosts and ports are mocks.
type manualWorld struct {
	*manualFolder
	// api serves HTTPS for manualHosts, at 443 and 8443. app serves plain HTTP at 127.0.0.1:8080.
	api, app *upstream
	// issuerKey signs for https://ci.example.com.
	issuerKey *callerKey
	servers   []*manualServer
}

type manualServer struct {
	command string
	output  output
	exited  chan struct{}
}

func inManualWorld(check func(*manualWorld, manualBlock)) manualCheck {
	return func(t *testing.T, b manualBlock) { enterManualWorld(t, func(w *manualWorld) { check(w, b) }) }
}

func enterManualWorld(t *testing.T, body func(*manualWorld)) {
	skipManualWhenRacing(t)
	needRunProgram(t, "curl")
	inOwnNetwork(t, func(t *testing.T) {
		w := &manualWorld{manualFolder: newManualFolder(t), issuerKey: newCallerKey(t, "ci")}
		w.put("hosts", "127.0.0.1 localhost\n"+manualAddress+" "+strings.Join(manualHosts, " ")+"\n")
		wantEqual(t, "mounting /etc/hosts", unix.Mount(filepath.Join(w.dir, "hosts"), "/etc/hosts", "", unix.MS_BIND, ""), nil)
		prints()(w, must(networkTool("ip"))(t)+" address add "+manualAddress+" dev lo")

		secured := serverTLS(must(w.ca.Issue(devca.Subject{DNSNames: manualHosts}))(t), nil)
		secured.ClientAuth, secured.ClientCAs = tls.VerifyClientCertIfGiven, w.ca.Pool()
		w.api, w.app = startTLSUpstream(t, secured, w.answer), startUpstream(t, nil)
		w.alsoServe(w.api, manualAddress+":443")
		w.alsoServe(w.api, manualAddress+":8443")
		w.alsoServe(w.app, "127.0.0.1:8080")
		body(w)
	})
}

func (w *manualWorld) alsoServe(u *upstream, address string) {
	l := must(net.Listen("tcp", address))(w.t)
	w.t.Cleanup(func() { _ = l.Close() })
	if u.TLS != nil {
		l = tls.NewListener(l, u.TLS)
	}
	go func() { _ = u.Config.Serve(l) }()
}

// answer is an identity provider, and otherwise an API that is careless enough to echo its credential.
func (w *manualWorld) answer(reply http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/.well-known/openid-configuration":
		fmt.Fprintf(reply, `{"issuer": "https://%s", "jwks_uri": "https://%[1]s/keys"}`, r.Host)
	case "/keys":
		fmt.Fprint(reply, w.issuerKey.set(w.t))
	case "/oauth2/token":
		reply.Header().Set("Content-Type", "application/json")
		fmt.Fprint(reply, `{"access_token": "issued", "token_type": "Bearer", "expires_in": 3600}`)
	default:
		fmt.Fprintf(reply, "%s got [%s]", r.Host, r.Header.Get("Authorization"))
	}
}

// mountProc makes /proc show this PID namespace, which --isolate needs.
func (w *manualWorld) mountProc() {
	wantEqual(w.t, "mounting /proc", unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""), nil)
}

func (w *manualWorld) shell(ctx context.Context, command string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "sh", "-c", command)
	cmd.Dir, cmd.Env = w.dir, w.environment()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	return cmd
}

func (w *manualWorld) run(command string) (stdout, stderr string, err error) {
	ctx, cancel := context.WithTimeout(w.t.Context(), patience)
	defer cancel()
	var out, errs output
	cmd := w.shell(ctx, command)
	cmd.Stdout, cmd.Stderr = &out, &errs
	err = cmd.Run()
	wantNoSecret(w.t, command, out.String()+errs.String())
	return out.String(), errs.String(), err
}

// serve leaves a command running until the test ends.
func (w *manualWorld) serve(command string) *manualServer {
	s, cmd := &manualServer{command: command, exited: make(chan struct{})}, w.shell(w.t.Context(), command)
	cmd.Stdout, cmd.Stderr = &s.output, &s.output
	if err := cmd.Start(); err != nil {
		w.t.Fatal(err)
	}
	go func() {
		_ = cmd.Wait()
		close(s.exited)
	}()
	w.t.Cleanup(func() {
		receive(w.t, "the end of "+command, s.exited)
		wantNoSecret(w.t, command, s.output.String())
		if w.t.Failed() {
			w.t.Logf("%s printed:\n%s", command, s.output.String())
		}
	})
	w.servers = append(w.servers, s)
	return s
}

func (w *manualWorld) wantServersUp() {
	for _, s := range w.servers {
		select {
		case <-s.exited:
			w.t.Fatalf("%s has ended", s.command)
		default:
		}
	}
}

// wantSent looks at the credential of the last request to the mock.
func (w *manualWorld) wantSent(authorization string) {
	w.t.Helper()
	wantEqual(w.t, "what the API was sent", w.api.last(w.t).Header.Get("Authorization"), authorization)
}

// grantToMe does as the token server's examples say. In here, the test is root.
func (w *manualWorld) grantToMe(file string) {
	w.put(file, strings.Replace(w.read(file), "{uid: 1000}", "{uid: 0}", 1))
}
