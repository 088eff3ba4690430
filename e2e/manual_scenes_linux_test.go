package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// These are the parts of the manual's checks that are too long for its table.

func needOpenSSL(t *testing.T) { needRunProgram(t, "openssl") }

func placeBuiltBinary(w *manualWorld) {
	wantEqual(w.t, "linking bin", os.Symlink(filepath.Dir(must(buildSendling())(w.t)), filepath.Join(w.dir, "bin")), nil)
}

func wantTokenSent(w *manualWorld) { w.wantSent("Bearer " + w.token) }

// placeProgram puts a script into the folder, and so on PATH.
func placeProgram(name, script string) func(*manualWorld) {
	return func(w *manualWorld) {
		w.put(name, "#!/bin/sh\n"+script+"\n")
		wantEqual(w.t, "chmod", os.Chmod(filepath.Join(w.dir, name), 0o700), nil)
	}
}

func serveTheShortFile(w *manualWorld, b manualBlock) {
	w.put("short.yaml", b.text)
	prints("api.github.com got [Bearer xxx", "www.example.com got []", "billing.internal:8443 got [Bearer xxx")(w,
		"sendling run -c short.yaml -- curl -s https://api.github.com/repos/acme/site https://www.example.com/ https://billing.internal:8443/")
	wantTokenSent(w)
	wantEqual(w.t, "the client certificate", clientName(w.api.last(w.t).TLS), "proxy.test")
}

func serveTheForwardProxy(w *manualWorld, b manualBlock) {
	wantEqual(w.t, "making way for write_ca", os.Remove(filepath.Join(w.dir, "ca.pem")), nil)
	// The mock stands for the issuer.
	w.put("server.yaml", strings.Replace(b.text, "token.actions.githubusercontent.com", "ci.example.com", 1)+"secrets: {NAME: {file: token}}\n")
	w.serve("sendling -c server.yaml")
	comesToPrint("LIVE")(w, "curl -s http://127.0.0.1:9901/ready")
	const curl = `curl -sS --cacert ca.pem --proxy-cacert roots.pem --resolve proxy.test:3128:127.0.0.1 -x "https://dev:$(cat token)@proxy.test:3128" `
	prints("api.github.com got [Bearer xxx")(w, curl+"https://api.github.com/user")
	wantTokenSent(w)
	prints("Sendling refused this request")(w, curl+"-X POST https://api.github.com/user")
}

func interceptWithTheNewCA(w *manualWorld) {
	w.put("lasting.yaml", w.read("egress.yaml")+"intercept: {ca: {cert: ca.crt, key: ca.key}}\n")
	prints("api.github.com got [Bearer xxx")(w, "sendling run -c lasting.yaml -- curl -sS --cacert ca.crt https://api.github.com/user")
}

func takeATokenFromTheServer(w *manualWorld, b manualBlock) {
	w.grantToMe("sds.yaml")
	w.serve("sendling sds -c sds.yaml").output.waitLine(w.t, "sds.sock")
	w.put("client.yaml", b.text)
	prints("billing.example.com got [Bearer xxx")(w, "sendling run -c client.yaml -- curl -sS https://billing.example.com/")
	wantTokenSent(w)
}

func provokeTheRefusal(w *manualWorld, b manualBlock) {
	// A client hides the body of a refused CONNECT, so this one is sent as a plain request.
	prints(b.text)(w, `sendling run -c egress.yaml -- sh -c 'curl -s -X CONNECT --request-target example.org:443 -H "Host: example.org:443" http://example.org:443/'`)
}

func compareAnAuditLine(w *manualWorld, b manualBlock) {
	w.grantToMe("sds.yaml")
	server := w.serve("sendling sds -c sds.yaml")
	comesToPrint("200")(w, "curl -s -o /dev/null -w '%{http_code}' --unix-socket http.sock -H 'Metadata: true' http://sds/v1/token/billing")
	varying := regexp.MustCompile(`"time":"[^"]*"|id":\d+|unix://[^"]*`)
	wantEqual(w.t, "the line", varying.ReplaceAllString(server.output.waitLine(w.t, `"granted"`), "…"), varying.ReplaceAllString(b.text, "…"))
}
