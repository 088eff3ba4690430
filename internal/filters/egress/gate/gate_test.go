package gate

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

var api = destination.Destination{Host: "api.test", Port: 443}

// recorder keeps what a TLS client writes, and answers nothing.
type recorder struct {
	net.Conn
	written []byte
}

func (r *recorder) Write(p []byte) (int, error) {
	r.written = append(r.written, p...)
	return len(p), nil
}

func (*recorder) Read([]byte) (int, error) { return 0, io.EOF }

func helloFor(name string) []byte {
	var r recorder
	_ = tls.Client(&r, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake()
	return r.written
}

func inSmallRecords(hello []byte) (records []byte) {
	for piece := range slices.Chunk(hello[5:], 7) {
		records = append(append(records, 22, 3, 1, 0, byte(len(piece))), piece...)
	}
	return records
}

// trickle lends one byte at a time, in the same place.
type trickle struct {
	message.Body
	data []byte
	lent [1]byte
}

func (b *trickle) Next() ([]byte, error) {
	if len(b.data) == 0 {
		return nil, io.EOF
	}
	b.lent[0], b.data = b.data[0], b.data[1:]
	return b.lent[:], nil
}

func TestTunnelIsPassedWholeOrNotAtAll(t *testing.T) {
	warning := []byte{21, 3, 1, 0, 2, 1, 90}
	for name, tt := range map[string]struct {
		sent   []byte
		passes bool
	}{
		"its own name":             {append(helloFor("api.test"), "more"...), true},
		"its own, in records":      {inSmallRecords(helloFor("api.test")), true},
		"no name":                  {helloFor(""), true},
		"another protocol":         {[]byte("SSH-2.0-x\r\n"), true},
		"one that starts like TLS": {[]byte{22, 200, 1}, true},
		"nothing":                  {nil, true},
		"another name":             {helloFor("other.test"), false},
		"another, in records":      {inSmallRecords(helloFor("other.test")), false},
		"another, after a warning": {append(warning, helloFor("other.test")...), false},
		"a malformed hello":        {[]byte{22, 3, 1, 0, 5, 1, 0, 0, 1, 0}, false},
	} {
		cuts := 0
		got, err := message.ReadAll(&watchedBody{Body: &trickle{data: tt.sent}, to: api, cut: func(*refusal) { cuts++ }}, 1<<20)
		if tt.passes && (err != nil || cuts != 0 || !bytes.Equal(got, tt.sent)) || !tt.passes && (!errors.Is(err, errOtherHost) || cuts != 1 || len(got) > 0) {
			t.Errorf("%s: %d of %d bytes passed, with %d cuts and %v", name, len(got), len(tt.sent), cuts, err)
		}
	}
}

type pastedEntry struct {
	Host           string
	Allow          []string
	AllowPrivate   bool     `yaml:"allow_private"`
	AllowAddresses []string `yaml:"allow_addresses"`
}

func paste(t *testing.T, why *refusal) pastedEntry {
	t.Helper()
	resp := why.reply(message.NewRequest(t.Context(), "GET", "", "/"))
	defer resp.Close()
	body, _ := message.ReadAll(resp.Body, 1<<20)
	if all := strings.ReplaceAll(string(body), "\n", "") + resp.Header.Get("proxy-status"); all != printable(all) {
		t.Errorf("the reply is not plain ASCII: %q", all)
	}
	var file map[string][]pastedEntry
	if err := yaml.Unmarshal(body, &file); err != nil || len(file) != 1 || len(file["upstreams"]) != 1 {
		t.Fatalf("%s is %v, %v; want one entry", body, file, err)
	}
	return file["upstreams"][0]
}

func TestClientsTextStaysTextInARefusal(t *testing.T) {
	for _, host := range []string{"null", "true", "1e3", "-a.test", "[::1]", "[::1]:8", "192.0.2.1:59", "a.test:8443", "2001-01-01"} {
		to, err := destination.Parse(host, destination.HTTPSPort)
		if err != nil {
			t.Fatal(err)
		}
		if got := paste(t, hostNotListed(&visit{to: to})).Host; got != host {
			t.Errorf("%s became %s", host, got)
		}
	}
	for path, rule := range map[string]string{
		`/a"],x:["`: `GET /a"],x:["`, "/a/b\nc: d": "GET /a/**", "/a/\x1b[2J\u2028": "GET /a/**", "/caf\u00e9": "GET /caf%C3%A9", "/a/b/../c": "GET /a/**",
		"/a/" + strings.Repeat("b", 9000): "GET /a/**",
	} {
		if got := paste(t, requestNotAllowed(new(message.Info), &visit{to: api, method: "GET", path: path})).Allow; !slices.Equal(got, []string{rule}) {
			t.Errorf("%q: the rules are %q, want %q", path, got, rule)
		}
	}
}

func TestAdviceForAnAddressOpensNoMoreThanItMust(t *testing.T) {
	v := &visit{to: api, entry: entry{upstream: "*.test"}}
	if got := paste(t, addressRefused(netip.MustParseAddr("10.0.0.1"), v)); got.Host != "api.test" || !got.AllowPrivate {
		t.Errorf("for a private address: %+v", got)
	}
	if got := paste(t, addressRefused(netip.MustParseAddr("fe80::1"), v)); got.AllowPrivate || !slices.Equal(got.AllowAddresses, []string{"fe80::1/128"}) {
		t.Errorf("for a link-local address: %+v", got)
	}
	v.entry.credentials = []string{"api"}
	if got := paste(t, addressRefused(netip.MustParseAddr("127.0.0.1"), v)); got.AllowPrivate || !slices.Equal(got.AllowAddresses, []string{"127.0.0.1/32"}) {
		t.Errorf("for loopback under a wildcard: %+v", got)
	}
	if why := unreachable(&message.DestinationError{Fault: message.NameUnresolved}, v); why.status != 502 || !why.allowed || why.yaml != "" {
		t.Errorf("for no address: %+v", why)
	}
}

func TestUnsafeGatesAreRefused(t *testing.T) {
	caller := func(proof string) string { return `proxy { callers { key: "a" value { ` + proof + ` } } }` }
	for text, problem := range map[string]string{
		``:                             "no entrance",
		`local { destination: "a:0" }`: "the port is not valid",
		caller(``):                     "no proof",
		caller(`certificate: ""`):      "it is empty",
		caller(`jwt { issuer: "https://idp.test" subject: "a" }`):              "an audience is required",
		caller(`jwt { issuer: "https://idp.test" audience: "a" }`):             "would match everyone",
		caller(`jwt { issuer: "http://idp.test" audience: "a" subject: "a" }`): "could replace keys",
	} {
		resource := compiletest.NewResource(t)
		ctx := extension.Context{Scope: resource.Scope(), Services: &extension.Services{KeySets: new(jwks.Cache)}, Stats: new(stats.Store).Root()}
		compileGate(ctx, compiletest.Parse(t, &egressv1.Gate{}, text), keyCache{})
		compiletest.WantProblem(t, resource, problem)
	}
}
