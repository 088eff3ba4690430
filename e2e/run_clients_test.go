//go:build unix

package e2e

import (
	"archive/tar"
	"archive/zip"
	"compress/gzip"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// runClient runs a script with the finest log, and then looks for the token in all that it left.
func (r *runRig) runClient(mode, script string, args ...string) string {
	r.t.Helper()
	c := r.run(0, append([]string{mode, "-l", "trace", "--audit", "audit.json", "--", "sh", "-ec", "env >&2\n" + script, "sh"}, args...)...)
	wantEqual(r.t, "reading the client's files", filepath.WalkDir(r.home, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			wantNoSecret(r.t, path, string(must(os.ReadFile(path))(r.t)))
		}
		return err
	}), nil)
	return c.stdout.String()
}

// needRunPython returns the interpreter itself, since a version manager's shim needs the user's home.
func needRunPython(t *testing.T) string {
	return strings.TrimSpace(string(must(exec.Command(needRunProgram(t, "python3"), "-c", "import sys; print(sys.executable)").Output())(t)))
}

func TestRunCurl(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		needRunProgram(t, "curl")
		r := newRunRig(t)
		_, url := r.listAPI(sayWelcome)
		r.env = append(r.env, "NO_PROXY=127.0.0.1", "no_proxy=*")
		got := r.runClient(mode, `curl -sSv -H "Authorization: Bearer $API_TOKEN" "$1"; curl -sSv --http1.1 "$1"`, url)
		wantEqual(t, "the replies", got, "welcome\nwelcome\n")
	})
}

func TestRunPythonUrllib(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		r := newRunRig(t)
		_, url := r.listAPI(sayWelcome)
		program := "import sys, urllib.request as u; r = u.urlopen(sys.argv[1]); print(r.headers, r.read().decode())"
		wantContains(t, "the reply", r.runClient(mode, `"$@"`, needRunPython(t), "-c", program, url), "welcome")
	})
}

// runGoVariable makes a copy of this process a Go client of the URL in it.
const runGoVariable = "SENDLING_E2E_GET"

func TestRunGoClient(t *testing.T) {
	if url := os.Getenv(runGoVariable); url != "" {
		if os.Getenv("HTTPS_PROXY") == "" {
			t.Fatal("there is no proxy")
		}
		response := must(http.Get(url))(t)
		defer response.Body.Close()
		fmt.Println(response.Proto, response.Header, string(must(io.ReadAll(response.Body))(t)))
		return
	}
	inBothRunModes(t, func(t *testing.T, mode string) {
		r := newRunRig(t)
		// Go sends nothing for loopback to a proxy.
		r.write("secrets: {api: {env: API_TOKEN}}", "upstreams: [{host: api.test, bearer: api, ca: roots.pem}]",
			fmt.Sprintf("proxy: {address: %q}", startRunParent(t, r.guardedAPI(sayWelcome).address())))
		r.env = append(r.env, runGoVariable+"=https://api.test/")
		wantContains(t, "the reply", r.runClient(mode, `"$1" -test.run='^TestRunGoClient$'`, must(os.Executable())(t)), "HTTP/2.0", "welcome")
	})
}

// Git sends its proxy password only after a 407, and compresses a long request.
func TestRunGit(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		git, r, root := needRunProgram(t, "git"), newRunRig(t), t.TempDir()
		r.env = append(r.env, "GIT_CONFIG_NOSYSTEM=1", "GIT_TERMINAL_PROMPT=0",
			"GIT_AUTHOR_NAME=test", "GIT_AUTHOR_EMAIL=test@example.com", "GIT_COMMITTER_NAME=test", "GIT_COMMITTER_EMAIL=test@example.com")
		onServer := func(script string) string {
			cmd := exec.Command("sh", "-ec", script)
			cmd.Dir, cmd.Env = root, r.env
			return string(must(cmd.Output())(t))
		}
		onServer(`git init -q --bare -b main repo.git; cd repo.git; git config http.receivepack true; tree=$(git mktree </dev/null)
			for name in main $(seq 40); do git update-ref refs/heads/$name $(git commit-tree -m $name $tree); done`)
		api, url := r.listAPI((&cgi.Handler{
			Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1", "GIT_CONFIG_NOSYSTEM=1"},
			Logger: slog.NewLogLogger(slog.DiscardHandler, slog.LevelInfo),
		}).ServeHTTP)
		r.runClient(mode, `export GIT_TRACE_CURL=1; git clone -q "$1/repo.git"; cd repo; echo pushed >file; git add file; git commit -qm add; git push -q`, url)
		wantEqual(t, "the pushed file", onServer("git -C repo.git show main:file"), "pushed\n")
		wantEqual(t, "a compressed request arrived", slices.ContainsFunc(api.seen(), func(req *http.Request) bool {
			return strings.HasSuffix(req.RequestURI, "/git-upload-pack") && req.Header.Get("Content-Encoding") == "gzip"
		}), true)
		wantContains(t, "the audit", string(must(os.ReadFile(filepath.Join(r.home, "audit.json")))(t)), `"status":407`)
	})
}

func TestRunPip(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		needRunProgram(t, "pip3")
		const wheel = "demo-1.0-py3-none-any.whl"
		r := newRunRig(t)
		_, url := r.listAPI(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path != "/"+wheel {
				w.Header().Set("Content-Type", "text/html")
				fmt.Fprintf(w, `<!DOCTYPE html><a href="/%s">%[1]s</a>`, wheel)
				return
			}
			archive := zip.NewWriter(w)
			defer archive.Close()
			for name, text := range map[string]string{
				"demo.py": "installed = True\n", "demo-1.0.dist-info/RECORD": "",
				"demo-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
				"demo-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
			} {
				file, _ := archive.Create(name)
				_, _ = io.WriteString(file, text)
			}
		})
		r.env = append(r.env, "PIP_CONFIG_FILE=/dev/null", "PIP_DISABLE_PIP_VERSION_CHECK=1")
		got := r.runClient(mode, `"$1" -m pip install -vv --no-input --retries 0 --index-url "$2/simple" --target site demo >&2; cat site/demo.py`, needRunPython(t), url)
		wantEqual(t, "the module", got, "installed = True\n")
	})
}

// A scoped package's name has an encoded slash.
func TestRunNpm(t *testing.T) {
	inBothRunModes(t, func(t *testing.T, mode string) {
		needRunProgram(t, "npm")
		const manifest = `{"name":"@scope/name","version":"1.0.0"}`
		r := newRunRig(t)
		api, url := r.listAPI(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path != "/name.tgz" {
				w.Header().Set("Content-Type", "application/json")
				fmt.Fprintf(w, `{"name":"@scope/name","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":
					{"name":"@scope/name","version":"1.0.0","dist":{"tarball":"https://%s/name.tgz"}}}}`, req.Host)
				return
			}
			compressed := gzip.NewWriter(w)
			defer compressed.Close()
			archive := tar.NewWriter(compressed)
			defer archive.Close()
			_ = archive.WriteHeader(&tar.Header{Name: "package/package.json", Mode: 0o644, Size: int64(len(manifest))})
			_, _ = io.WriteString(archive, manifest)
		})
		// Through any proxy, npm's agent does not tell Node an IP address to match the certificate against.
		host := strings.Replace(url, "https://127.0.0.1", "localhost", 1)
		r.write("secrets: {api: {env: API_TOKEN}}",
			fmt.Sprintf("upstreams: [{host: %q, bearer: api, ca: roots.pem, allow_private: true, allow: [GET /**]}]", host))
		r.env = append(r.env, "npm_config_globalconfig=/dev/null", "npm_config_update_notifier=false", "npm_config_registry=https://"+host)
		got := r.runClient(mode, `echo {} >package.json; npm install --no-audit --no-fund --fetch-retries 0 --loglevel silly @scope/name >&2
			cat node_modules/@scope/name/package.json`)
		wantEqual(t, "the package", got, manifest)
		wantEqual(t, "the path arrived as it was sent", slices.ContainsFunc(api.seen(), func(req *http.Request) bool { return req.RequestURI == "/@scope%2fname" }), true)
	})
}
