package uritemplate

import (
	"strings"
	"testing"
)

func TestMatching(t *testing.T) {
	tests := []struct{ template, fits, misses string }{
		{"/", "/ /?q", "/a //"},
		{"/a.b/", "/a.b/", "/a.b /aXb/"},
		{"/a/*", "/a/b /a/b%2Fc /a/* /a/b?c/d /a/b#c/d", "/a/ /a/b/ /a/b/c /x/a/b /a/b|c"},
		{"/a/**", "/a/ /a/b /a/b/c/", "/a /ab/"},
		{"/*.ts", "/a.ts /a.b.ts", "/.ts /a/b.ts /aXts"},
		{"/**/end", "/a/b/end //end", "/end /a/end/"},
		{"/{id}/{file=v/*/**}.m3u8", "/1/v/a/b/c.m3u8", "/1/w/a/b.m3u8 /1/v/a.m3u8"},
		{"/a*b", "/a*b", "/aXb /b"},
	}
	for _, tt := range tests {
		template, err := parse(tt.template)
		if err != nil {
			t.Fatalf("%s: %v", tt.template, err)
		}
		for paths, want := range map[string]bool{tt.fits: true, tt.misses: false} {
			for path := range strings.FieldsSeq(paths) {
				if template.Matches(path) != want {
					t.Errorf("%s matches %s = %v", tt.template, path, !want)
				}
			}
		}
	}
}

func TestInvalidTemplates(t *testing.T) {
	for template, want := range map[string]string{
		"a":                        "does not start",
		"/a//b":                    "cannot be a segment",
		"/a b":                     "cannot be a segment",
		"/a{b}":                    "cannot be a segment",
		"/{a=}":                    "cannot be a segment",
		"/{a":                      "not closed",
		"/{1a}":                    "cannot name",
		"/{abcdefghijklmnopq}":     "cannot name",
		"/{a}/{a}":                 "twice",
		"/{a}/{b}/{c}/{d}/{e}/{f}": "more than 5",
		"/**/*":                    "follows",
		"/{a=**}/{b}":              "follows",
		"/{a=*x}":                  "after a wildcard",
		"/*x/y":                    "only the last",
	} {
		if _, err := parse(template); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error = %v, want %q", template, err, want)
		}
	}
}

func TestRewriting(t *testing.T) {
	from, err := parse("/{user}/{rest=**}")
	if err != nil {
		t.Fatal(err)
	}
	to, err := from.parseRewrite("/$1/{rest}-{user}x")
	if err != nil {
		t.Fatal(err)
	}
	if got, ok := (Rewrite{from, to}).Apply("/$ann/a/b"); !ok || got != "/$1/a/b-$annx" {
		t.Errorf("rewritten = %q, %v", got, ok)
	}
	if got, ok := (Rewrite{from, to}).Apply("/ann"); ok {
		t.Errorf("a path that does not fit became %q", got)
	}
	for _, invalid := range []string{"{user}", "/a//b", "/{other}", "/{}", "/{user", "/a?b"} {
		if _, err := from.parseRewrite(invalid); err == nil {
			t.Errorf("%s was accepted", invalid)
		}
	}
}
