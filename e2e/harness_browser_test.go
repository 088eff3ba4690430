package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// browser is one tab of headless Chromium, driven over its DevTools pipe.
type browser struct {
	t        *testing.T
	commands *os.File
	replies  *os.File
	reader   *bufio.Reader
	lastID   int
	session  string
	// complaints are the page's exceptions and dialogs, and what its policy blocked.
	complaints []string
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	program, err := exec.LookPath("chromium")
	if err != nil && os.Getenv("CI") != "" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip("chromium is not on PATH")
	}
	// Chromium's helpers may still write here as it exits, which t.TempDir would take for a failure.
	profile := must(os.MkdirTemp(binDir, "chromium"))(t) //nolint:usetesting // see above
	cmd := exec.Command(program, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
		"--hide-scrollbars", "--user-data-dir="+profile, "--remote-debugging-pipe")
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox")
	}
	itsCommands, commands, err := os.Pipe()
	wantEqual(t, "making a pipe", err, nil)
	replies, itsReplies, err := os.Pipe()
	wantEqual(t, "making a pipe", err, nil)
	cmd.ExtraFiles = []*os.File{itsCommands, itsReplies}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	_, _ = itsCommands.Close(), itsReplies.Close()
	t.Cleanup(func() {
		// It exits when its pipe closes.
		_, _ = commands.Close(), replies.Close()
		defer time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop()
		_ = cmd.Wait()
	})

	b := &browser{t: t, commands: commands, replies: replies, reader: bufio.NewReader(replies)}
	var tab struct{ TargetID, SessionID string }
	b.call("Target.createTarget", `{"url": "about:blank"}`, &tab)
	b.call("Target.attachToTarget", fmt.Sprintf(`{"targetId": %q, "flatten": true}`, tab.TargetID), &tab)
	b.session = tab.SessionID
	for _, domain := range []string{"Page", "Runtime", "Log"} {
		b.call(domain+".enable", "{}", nil)
	}
	return b
}

// call decodes the reply into result, unless that is nil.
func (b *browser) call(method, params string, result any) {
	b.t.Helper()
	b.lastID++
	session := ""
	if b.session != "" {
		session = fmt.Sprintf(`, "sessionId": %q`, b.session)
	}
	must(fmt.Fprintf(b.commands, `{"id": %d, "method": %q, "params": %s%s}`+"\x00", b.lastID, method, params, session))(b.t)
	_ = b.replies.SetReadDeadline(time.Now().Add(patience))
	for {
		var reply struct {
			ID                    int
			Method                string
			Params, Result, Error json.RawMessage
		}
		text := must(b.reader.ReadBytes(0))(b.t)
		wantEqual(b.t, "decoding Chromium's reply", json.Unmarshal(text[:len(text)-1], &reply), nil)
		switch {
		case reply.Method == "Runtime.exceptionThrown", reply.Method == "Page.javascriptDialogOpening",
			reply.Method == "Log.entryAdded" && strings.Contains(string(reply.Params), `"source":"security"`):
			b.complaints = append(b.complaints, string(reply.Params))
		case reply.ID != b.lastID:
		case reply.Error != nil:
			b.t.Fatalf("%s: %s", method, reply.Error)
		case result != nil:
			wantEqual(b.t, "decoding the result", json.Unmarshal(reply.Result, result), nil)
			return
		default:
			return
		}
	}
}

func (b *browser) open(url string) {
	b.t.Helper()
	b.call("Page.navigate", fmt.Sprintf(`{"url": %q}`, url), nil)
}

func (b *browser) setWindow(width, height int, colours string) {
	b.t.Helper()
	b.call("Emulation.setDeviceMetricsOverride", fmt.Sprintf(`{"width": %d, "height": %d, "deviceScaleFactor": 1, "mobile": false}`, width, height), nil)
	b.call("Emulation.setEmulatedMedia", fmt.Sprintf(`{"features": [{"name": "prefers-color-scheme", "value": %q}]}`, colours), nil)
}

// evaluate returns the value of a JavaScript expression as text, which is empty if it throws.
func (b *browser) evaluate(expression string) string {
	b.t.Helper()
	var reply struct{ Result struct{ Value string } }
	b.call("Runtime.evaluate", fmt.Sprintf(`{"expression": %s}`, must(json.Marshal("String("+expression+")"))(b.t)), &reply)
	return reply.Result.Value
}

// waitText waits until what a reader sees in an element holds all of the parts.
func (b *browser) waitText(selector string, parts ...string) {
	b.t.Helper()
	var text string
	failedBefore := b.t.Failed()
	defer func() {
		if b.t.Failed() && !failedBefore {
			b.t.Logf("it shows:\n%s\nThe browser's complaints: %s", text, b.complaints)
		}
	}()
	eventually(b.t, fmt.Sprintf("%s shows %q", selector, parts), func() bool {
		text = b.evaluate(fmt.Sprintf(`[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.innerText)`, selector))
		for _, part := range parts {
			if !strings.Contains(text, part) {
				return false
			}
		}
		return true
	})
}

func (b *browser) screenshot() []byte {
	b.t.Helper()
	var image struct{ Data []byte }
	b.call("Page.captureScreenshot", "{}", &image)
	return image.Data
}
