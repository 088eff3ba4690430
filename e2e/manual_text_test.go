package e2e

import (
	"io/fs"
	"maps"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// manualLink returns the file of the checkout that a link leads to, or "" for another site.
func manualLink(t *testing.T, from, link string) (file, anchor string) {
	target := must(url.Parse(link))(t)
	switch {
	case target.IsAbs():
		return "", ""
	case target.Path == "":
		return from, target.Fragment
	}
	return path.Join(path.Dir(from), target.Path), target.Fragment
}

func TestManualLinksResolve(t *testing.T) {
	t.Parallel()
	pages := must(readManual())(t)
	for name, page := range pages {
		for _, link := range page.links {
			file, anchor := manualLink(t, name, link)
			if file == "" {
				continue
			}
			if _, err := fs.Stat(checkout, file); err != nil {
				t.Errorf("%s links to %s: %v", name, link, err)
			} else if anchor != "" && (pages[file] == nil || !pages[file].anchors[anchor]) {
				t.Errorf("%s links to %s, which has no such heading", name, link)
			}
		}
	}
}

func TestManualReachesEachPageInTwoSteps(t *testing.T) {
	t.Parallel()
	pages := must(readManual())(t)
	reached := map[string]bool{"README.md": true}
	for range 2 {
		for _, name := range slices.Collect(maps.Keys(reached)) {
			for _, link := range pages[name].links {
				if file, _ := manualLink(t, name, link); pages[file] != nil {
					reached[file] = true
				}
			}
		}
	}
	for name := range pages {
		if !reached[name] {
			t.Errorf("neither the README nor a page that it lists links to %s", name)
		}
	}
}

func TestManualNamesPagesThatExistInTheCode(t *testing.T) {
	t.Parallel()
	pages := must(readManual())(t)
	for _, name := range regexp.MustCompile(`docs/[a-z0-9/-]+\.md`).FindAllString(must(readProductCode())(t), -1) {
		if pages[name] == nil {
			t.Errorf("the code refers to %s, which is not there", name)
		}
	}
}

func TestManualTroubleshootsRealMessages(t *testing.T) {
	t.Parallel()
	messages := must(readManual())(t)["docs/operation.md"].messages
	if len(messages) == 0 {
		t.Fatal("docs/operation.md has no table of messages")
	}
	for _, message := range messages {
		wantInTheCode(t, strings.Split(message, "…")...)
	}
}

func wantInTheCode(t *testing.T, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(must(readProductCode())(t), strings.TrimSpace(phrase)) {
			t.Errorf("the code never says %q", phrase)
		}
	}
}

func TestManualHasATestForEachExample(t *testing.T) {
	t.Parallel()
	exampleTest := regexp.MustCompile(`(?ms)^func Test\w+Examples?\(t \*testing\.T\) \{$.*?^\}$`)
	tests := strings.Join(exampleTest.FindAllString(must(readGoFiles("e2e", isTestFile))(t), -1), "")
	for _, entry := range must(fs.ReadDir(checkout, "examples"))(t) {
		// A reader who tries examples/sds.yaml leaves a token and sockets beside it.
		if name := entry.Name(); name != "token" && path.Ext(name) != ".sock" && !strings.Contains(tests, `"`+name+`"`) {
			t.Errorf("no Test…Example in e2e names %q; write one that sends traffic through it", name)
		}
	}
}
