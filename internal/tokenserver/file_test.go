package tokenserver

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/blame"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

// compileText adds a listener and some secrets, unless text has its own.
func compileText(t *testing.T, text string) (*Server, error) {
	if !strings.HasPrefix(text, "secrets:") {
		text += "\nsecrets: {a: {file: a}, ab: {file: a}, a/b: {file: a}, a.b: {file: a}, 'kubernetes://own': {file: a}}"
	}
	path := filepath.Join(t.TempDir(), "sds.yaml")
	if err := os.WriteFile(path, []byte(text+"\nlisten: unix:///sds.sock"), 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := Read(path)
	if err != nil {
		return nil, err
	}
	s := newServer(Options{Log: slog.New(slog.DiscardHandler), Audit: io.Discard, LookupEnv: func(string) (string, bool) { return "", false }})
	t.Cleanup(s.Close)
	g, err := compileFile(f, s.pool, s.env, nil)
	if err == nil {
		s.current.Store(g)
		s.door.Enforce(g.policy)
	}
	return s, err
}

const (
	withProvider   = "jwt_providers: {ci: {keys: {file: k}, audiences: [x]}}\n"
	withKubernetes = "kubernetes: {audiences: [x], api: {url: 'https://127.0.0.1:1', token: {file: t}, namespace: home}}\n"
)

func TestSlipsThatWouldChangeWhoGetsWhatAreErrors(t *testing.T) {
	to := func(callers string) string {
		return withProvider + withKubernetes + "grants: [{to: {" + callers + "}, secrets: [a]}]"
	}
	for text, want := range map[string]string{
		to("uid: , gid: 1"):                                      "sds.yaml:3: grants[0].to.uid: it is blank",
		to("uid: 1, gid: ~"):                                     "to.gid: it is blank",
		to("uid: '', gid: 1"):                                    "to.uid: ",
		to("uid: 1, spiffe: "):                                   "to.spiffe: it is blank",
		to("uid: 1, spiffe: ''"):                                 "to.spiffe: ",
		to("uid: 1, serviceAccount: null"):                       "to.service_account: it is blank",
		to("uid: 1, jwt: "):                                      "to.jwt: it is blank",
		to("jwt: {provider: ci, subject: , claims: {a: b}}"):     "jwt.subject: it is blank",
		to("jwt: {provider: ci, subject: s, claims: }"):          "jwt.claims: it is blank",
		to("jwt: {provider: ci, subject: s, claims: {}}"):        "jwt.claims: it is blank",
		to("jwt: {provider: ci, subject: s, claims: {ref: }}"):   "it is empty",
		to("jwt: {provider: ci, claims: {ref: main, ref: '*'}}"): "comes again",
		to("service_account: pay/"):                              "not NAMESPACE/NAME",
		to("spiffe: 'spiffe://'"):                                "not a SPIFFE ID",
		"socket_mode:":                                           "socket_mode: it is blank",
		"max_streams: 0":                                         "it is blank or 0",
		strings.Replace(withKubernetes, "home", "", 1):           "api.namespace: it is empty",
		to("jwt: {provider: ci, subject: '', claims: {a: b}}"):   "jwt.subject: it is empty",
		"tls:": "tls: it is blank",
		"http: [{listen: 'unix:///h', socket_mode: ''}]":                                "http[0].socket_mode: it is blank",
		"jwt_providers: {ci: {issuer: '', keys: {file: k}, audiences: [x]}}":            "issuer: it is blank",
		"jwt_providers: {ci: {issuer: 'https://i.test', ca: , audiences: [x]}}":         "ca: it is blank",
		"jwt_providers: {ci: {issuer: 'https://i.test', jwks_url: '', audiences: [x]}}": "jwks_url: it is blank",
		"secrets: {'a*': {file: a}}":                                                    "cannot have a *",
	} {
		if _, err := compileText(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngave %v, want %q", text, err, want)
		}
	}
}

func TestTheLastGrantCanBeTakenOut(t *testing.T) {
	for _, text := range []string{"grants:", "grants: []", "secrets:\ngrants:", "grants: [{to: {uid: 1}, secrets: []}]"} {
		if _, err := compileText(t, text); err != nil {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestTokensAreJudgedAgainOnlyIfTheRulesChange(t *testing.T) {
	const rules = withProvider + withKubernetes
	s, err := compileText(t, rules)
	if err != nil {
		t.Fatal(err)
	}
	old := s.current.Load()
	for text, wantSame := range map[string]bool{
		rules + "max_streams: 5":                true,
		withProvider:                            false,
		withKubernetes:                          false,
		strings.Replace(rules, "[x]", "[y]", 1): false,
		strings.Replace(rules, "{file: k}", "{file: other}", 1): false,
	} {
		if err := os.WriteFile(old.file.path, []byte(text+"\nlisten: unix:///sds.sock"), 0o600); err != nil {
			t.Fatal(err)
		}
		f, err := Read(old.file.path)
		if err != nil {
			t.Fatal(err)
		}
		next, err := compileFile(f, s.pool, s.env, old)
		if err != nil {
			t.Fatal(err)
		}
		if same := next.policy.Verifier.BearerRules == old.policy.Verifier.BearerRules; same != wantSame {
			t.Errorf("%s\nthe rules are the same: %v", text, same)
		}
		next.release()
	}
}

func TestOnlyTheFirstProblemsAreReported(t *testing.T) {
	for _, grant := range []string{"{},", "a,"} {
		_, err := compileText(t, "grants: ["+strings.Repeat(grant, 2*blame.MostShown)+"]")
		if lines := strings.Split(fmt.Sprint(err), "\n"); len(lines) != blame.MostShown+1 || !strings.Contains(lines[blame.MostShown], "more problems") {
			t.Errorf("%s gave %d lines, ending in %q", grant, len(lines), lines[len(lines)-1])
		}
	}
}

func TestWhatAGrantCovers(t *testing.T) {
	names := strings.Fields(`a ab a/b a.b A unknown * kubernetes://own kubernetes://home/own kubernetes://web kubernetes://home/web
		kubernetes://web-cacert kubernetes://pay/web kubernetes://pay/web-cacert kubernetes://pay/../home/web kubernetes://pay/web/key
		configmap://pay/ca configmap://pay/ca-cacert configmap://pay/ca-cacert-cacert`)
	for pattern, want := range map[string]string{
		"a":                                "a",
		"a.b":                              "a.b",
		"a*":                               "a ab a.b",
		"**":                               "a ab a/b a.b kubernetes://own",
		"kubernetes://own":                 "kubernetes://own",
		"kubernetes://web":                 "kubernetes://web kubernetes://home/web",
		"kubernetes://*-cacert":            "kubernetes://web-cacert",
		"kubernetes://pay/*":               "kubernetes://pay/web kubernetes://pay/web-cacert",
		"kubernetes://*/web":               "kubernetes://web kubernetes://home/web kubernetes://pay/web",
		"configmap://pay/ca-cacert":        "configmap://pay/ca configmap://pay/ca-cacert",
		"configmap://pay/ca-cacert-cacert": "configmap://pay/ca-cacert-cacert",
	} {
		s, err := compileText(t, withKubernetes+"grants: [{to: {uid: 0, gid: 2}, secrets: ['"+pattern+"']}]")
		if err != nil {
			t.Fatal(err)
		}
		for process, want := range map[*identity.Process]string{{GID: 2}: want, {GID: 3}: "", {UID: 1, GID: 2}: "", nil: ""} {
			caller, err := s.door.Admit(t.Context(), identity.Evidence{Process: process})
			if err != nil {
				t.Fatal(err)
			}
			var granted []string
			for _, name := range names {
				if caller.Judge(name).Granted {
					granted = append(granted, name)
				}
			}
			if got := strings.Join(granted, " "); got != want {
				t.Errorf("%s gives %v %q, want %q", pattern, process, got, want)
			}
		}
	}
}
