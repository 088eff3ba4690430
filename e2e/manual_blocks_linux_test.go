package e2e

import (
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"testing"
)

// manualCheck proves one block. It calls t.Parallel, or inOwnNetwork.
type manualCheck func(*testing.T, manualBlock)

func skipManualWhenRacing(t *testing.T) {
	if raceEnabled() {
		t.Skip("the run without the race detector proves the manual, at a tenth of the cost")
	}
}

func TestManualBlocks(t *testing.T) {
	skipManualWhenRacing(t)
	t.Parallel()
	pages, checks := must(readManual())(t), manualChecks()
	for _, name := range slices.Sorted(maps.Keys(pages)) {
		for _, block := range pages[name].blocks {
			check := unchecked
			if left := checks[block.section()]; len(left) > 0 {
				check, checks[block.section()] = left[0], left[1:]
			}
			// A slash would stand for a level of subtests in -run.
			t.Run(fmt.Sprint(strings.ReplaceAll(name, "/", "_"), ":", block.line), func(t *testing.T) { check(t, block) })
		}
	}
	t.Run("each check has a block", func(t *testing.T) {
		for section, left := range checks {
			if len(left) > 0 {
				t.Errorf("manualChecks has %d more under %q than there are blocks", len(left), section)
			}
		}
	})
}

func unchecked(t *testing.T, b manualBlock) {
	t.Errorf("this block has no check; add one to manualChecks, under %q", b.section())
}

// provided skips the check on a machine that lacks what it needs.
func (check manualCheck) provided(need func(*testing.T)) manualCheck {
	return func(t *testing.T, b manualBlock) {
		need(t)
		check(t, b)
	}
}

// excerptOf is for a block that a file of the checkout has too, apart from white space.
func excerptOf(name string) manualCheck {
	return func(t *testing.T, b manualBlock) {
		t.Parallel()
		squeeze := func(text string) string { return strings.Join(strings.Fields(text), " ") }
		if !strings.Contains(squeeze(string(must(fs.ReadFile(checkout, name))(t))), squeeze(b.text)) {
			t.Errorf("%s does not have this:\n%s", name, b.text)
		}
	}
}

// messageWith is for a message that is shown with made-up values, and takes its fixed words.
func messageWith(phrases ...string) manualCheck {
	return func(t *testing.T, b manualBlock) {
		t.Parallel()
		wantContains(t, "the block", b.text, phrases...)
		wantInTheCode(t, phrases...)
	}
}

// diagram is for a block that is no example of anything.
func diagram(t *testing.T, b manualBlock) {
	t.Parallel()
	wantEqual(t, "the block's language", strings.TrimPrefix(b.language, "text"), "")
}
