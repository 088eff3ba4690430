package destination

import (
	"strings"
	"testing"
)

func TestSpellingsOfOnePlaceAgree(t *testing.T) {
	for _, tt := range []struct{ text, want, authority string }{
		{"example.com", "example.com:443", "example.com"},
		{"Example.COM.:443", "example.com:443", "example.com"},
		{"my_db:5432", "my_db:5432", "my_db:5432"},
		{"1password.com", "1password.com:443", "1password.com"},
		{"0x.example", "0x.example:443", "0x.example"},
		{"192.0.2.1:65535", "192.0.2.1:65535", "192.0.2.1:65535"},
		{"[2001:DB8:0:0::1]", "[2001:db8::1]:443", "[2001:db8::1]"},
		{"[::1]:80", "[::1]:80", "[::1]:80"},
	} {
		got, err := Parse(tt.text, HTTPSPort)
		if err != nil || got.String() != tt.want || got.Authority(HTTPSPort) != tt.authority {
			t.Errorf("%s = %s and %s, %v; want %s and %s", tt.text, got, got.Authority(HTTPSPort), err, tt.want, tt.authority)
		}
	}
}

func TestAmbiguousPlacesAreRefused(t *testing.T) {
	for cause, texts := range map[string][]string{
		"user name":        {"a@example.com", "a:b@example.com:443"},
		"port is not":      {"a:0", "a:", "a:080", "a:+80", "a:65536", "a:80/x", "a:http"},
		"no host":          {"", ".", ":443"},
		"character":        {"a b", "a/b", "b\u00fccher.example", "\u212aey.example", "a%2eb", "*.example", "a\x00", "a]"},
		"empty or too":     {"a..b", ".a", "a..", strings.Repeat("a", 64)},
		"at most 253":      {strings.Repeat("a.", 130)},
		"ends in a number": {"127.1", "0x7f.0.0.1", "0177.0.0.1", "2130706433", "0X7F000001", "1.2.3.4.", "1.2.3.256", "a.1"},
		"one colon":        {"::1", "a:1:2"},
		"no IPv6":          {"[1.2.3.4]", "[::1]x", "[a]"},
		"zone":             {"[fe80::1%eth0]"},
		"IPv6 form":        {"[::ffff:127.0.0.1]", "[::ffff:7f00:1]"},
	} {
		for _, text := range texts {
			if got, err := Parse(text, HTTPSPort); err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("%q = %v, %v; want an error with %q", text, got, err, cause)
			}
		}
	}
	if _, err := Parse("example.com", 0); err == nil {
		t.Error("a host without a port was taken, although there is no default")
	}
}

func FuzzCanonicalFormIsStable(f *testing.F) {
	for _, seed := range []string{"A.b.:1", "[::A]", "1.2.3.4:5"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		first, err := Parse(text, HTTPPort)
		if err != nil {
			return
		}
		if again, err := Parse(first.String(), 0); again != first {
			t.Errorf("%q is %v, which is %v, %v", text, first, again, err)
		}
	})
}

func TestIsSpeltAgreesWithString(t *testing.T) {
	for _, d := range []Destination{{"a.test", 443}, {"a.test", 43}, {"::1", 443}} {
		for _, text := range []string{"", "a.test", "a.test:443", "A.test:443", "a.test:43", "a.test:0443", "[a.test]:443", "[::1]:443", "::1:443", "[::1x:443"} {
			if got := d.IsSpelt(text); got != (text == d.String()) {
				t.Errorf("%v.IsSpelt(%q) = %v", d, text, got)
			}
		}
	}
}
