package pathrule

import (
	"math/rand/v2"
	"net/url"
	"path"
	"regexp"
	"strings"
	"testing"
)

func mustCompile(t testing.TB, pattern string) *Pattern {
	t.Helper()
	p, err := Compile(pattern)
	if err != nil {
		t.Fatalf("%s: %v", pattern, err)
	}
	return p
}

func TestMatch(t *testing.T) {
	for _, tt := range []struct{ pattern, allowed, refused string }{
		{"/**", "/ /@scope%2fname /../x //a /%00", "* http://a/"},
		{"/", "/ /?a=b", "/a"},
		{"/user", "/user /user?next=/../admin /%75ser", "/user/ /User /users /user;x /%2575ser"},
		{"/users/*", "/users/a /users/a%20b /users/a;v=1 /users/a..b", "/users /users/ /users/a/b /users/a%2fb /users/. /users/.. /users/;x /users/%20"},
		{"/a/**/z", "/a/z /a/b/c/z /a/z/z", "/a/b /a/z/b /a/b%3f/z /a/b%23/z /a/b;/z /a/b%00/z"},
		{"/files/*.txt", "/files/a.txt /files/a.txt.txt /files/100%25.txt", "/files/a.key /files/a.key;.txt /files/a.key%00.txt /files/a.key#.txt"},
		{"/a*b*c", "/abc /a-b-b-c", "/ac /acb /ab/c"},
		{"/café/*", "/caf%C3%A9/x /caf%c3%a9/x /café/%E6%97%A5", "/cafe/x"},
		{"/@scope%2fname", "/@scope%2fname /@scope%2Fname /%40scope%2fname", "/@scope/name /@scope%2fother /@scope%252fname"},
		{"/@scope%2f*", "/@scope%2fname", "/@scope%2f..%2fother /@scope%2fa%2fb"},
		{"/@scope*/**", "/@scope%2fname /@scope/name/-/name-1.0.0.tgz", "/@scope%2f..%2f@other%2fname"},
		{"/p/g%2Fr/**", "/p/g%2Fr/issues", "/p/g/r/issues /p/g%2Fr/../g/r/issues"},
		{
			"/repos/acme/**",
			`/repos/acme /repos/acme/ /repos/acme/a/../b /repos/acme//a /repos/acme/a%2fb /repos/acme/.git/a...b /repos/acme/50%
			/repos/acme/a%20b;c=d/%E6%97%A5%2F%5C%23%3F%2525 /repos/acme/x?../../..`,
			`/repos/acmes /repos/acme/.. /repos/acme/../x /repos/acme/%2e%2E/x /repos/acme/.%2e%2fx /repos/acme/%252e%252e%252fx
			/repos/acme/%25%32%65%25%32%65/x /repos/acme/..\x /repos/acme/..%5cx /repos/acme/..;/x /repos/acme/..%3bx/x /repos/acme/;/../x
			/repos/acme//../x /repos/acme/a%2fb/../../x /repos/acme/%c0%ae%c0%ae/x /repos/acme/..%c0%afx /repos/acme/..%e0%80%afx
			/repos/acme/..%c1%1cx /repos/acme/%u002e%u002e/x /repos/acme/%ef%bc%8e%ef%bc%8e/x /repos/acme/.%09./x /repos/acme/..%20/x
			/repos/acme/.%ff./x /repos/acme/..%00/a /repos/acme/..#/acme /repos/acme/..%3f/acme /x/../repos/acme/a //repos/acme/a`,
		},
	} {
		p := mustCompile(t, tt.pattern)
		for path := range strings.FieldsSeq(tt.allowed) {
			if !p.Match(path) {
				t.Errorf("%s refuses %s", p, path)
			}
		}
		for path := range strings.FieldsSeq(tt.refused) {
			if p.Match(path) {
				t.Errorf("%s allows %s", p, path)
			}
		}
	}
}

func TestBadPatternsNameTheirFix(t *testing.T) {
	for pattern, fix := range map[string]string{
		"": "write it as", "repos/*": "write it as", "/a?b=c": "remove the ?", "/a b": "percent-encode", "/a**": "between slashes",
		"/a/../b": "leads to", "/a/%2e%2e": "leads to", "/a%2A": "write *", "/a%252a": "write *",
	} {
		if _, err := Compile(pattern); err == nil || !strings.Contains(err.Error(), fix) {
			t.Errorf("%q: %v, want an error with %q", pattern, err, fix)
		}
	}
}

func TestOrdinaryPathAllocatesNothing(t *testing.T) {
	p := mustCompile(t, "/repos/*/a*/**")
	if n := testing.AllocsPerRun(10, func() { p.Match("/repos/x/acme/issues/1?state=open") }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

var parameters = regexp.MustCompile(`;[^/]*`)

// servers are built from the standard library, and share no code with the steps.
var servers = []func(string) string{
	path.Clean,
	func(p string) string {
		if decoded, err := url.PathUnescape(p); err == nil {
			return decoded
		}
		return p
	},
	func(p string) string { return strings.ReplaceAll(p, `\`, "/") },
	func(p string) string { return parameters.ReplaceAllString(p, "") },
	func(p string) string {
		if u, err := url.Parse(p); err == nil {
			return new(url.URL{Path: "/"}).ResolveReference(u).EscapedPath()
		}
		return p
	},
}

func randomPath(random *rand.Rand, pieces []string) string {
	text := "/open/"
	for range 1 + random.IntN(7) {
		text += pieces[random.IntN(len(pieces))]
	}
	return text
}

func TestNoChainOfServersLeavesWhatIsAllowed(t *testing.T) {
	random, p, allowed := rand.New(rand.NewPCG(1, 2)), mustCompile(t, "/open/**"), 0
	pieces := strings.Fields(`/ / / a a/ open .. .. ../ . %2e %2E%2e %2f %5c \ ; %3b %25 %252e %252f 2e %23 %3f %00 %20`)
	const paths = 10000
	for range paths {
		sent := randomPath(random, pieces)
		if !p.Match(sent) {
			if suggested := Suggest(sent); !mustCompile(t, suggested).Match(sent) {
				t.Fatalf("%s, which was suggested for %s, does not match it", suggested, sent)
			}
			continue
		}
		allowed++
		for range 10 {
			seen := sent
			for range 6 {
				if seen = servers[random.IntN(len(servers))](seen); !strings.HasPrefix(seen+"/", "/open/") {
					t.Fatalf("%s is allowed, and can become %s", sent, seen)
				}
			}
		}
	}
	if allowed < paths/2 || allowed == paths {
		t.Errorf("%d of %d paths were allowed, so little was tested", allowed, paths)
	}
}

func TestPathsThatCannotClimbAreAllowed(t *testing.T) {
	random, p := rand.New(rand.NewPCG(3, 4)), mustCompile(t, "/open/**")
	pieces := strings.Fields(`/ name v1.2 a..b %20 %2F %5C ;k=v %25 %23 %3F %C3%A9 @ + : ~ %`)
	for range 3000 {
		if sent := randomPath(random, pieces); !p.Match(sent) {
			t.Fatalf("%s is refused", sent)
		}
	}
}

func FuzzSuggestionMatches(f *testing.F) {
	for _, seed := range []string{"a/b", "a/**b", "a/%2a", "a/../b", "\xc0\xae\xfe", "a b#c", strings.Repeat("a/", 400)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		if suggested := Suggest("/" + rest); !mustCompile(t, suggested).Match("/" + rest) {
			t.Errorf("%q does not match %q", suggested, "/"+rest)
		}
	})
}
