package route

import (
	"fmt"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

func TestTheIndexLeavesFewRulesToTry(t *testing.T) {
	const count = 2000
	for name, cluesOf := range map[string]func(i int) clues{
		"prefixes":    func(i int) clues { return clues{pathStart: fmt.Sprint("/api/", i)} },
		"expressions": func(i int) clues { return clues{pathStart: literalStart(fmt.Sprintf("^/(api)/%d/[a-z]+", i))} },
		"headers": func(i int) clues {
			return clues{pathStart: "/", headers: []exactHeader{{":method", "GET"}, {"tenant", fmt.Sprint(i)}}}
		},
	} {
		all := make([]clues, count)
		for i := range all {
			all[i] = cluesOf(i)
		}
		req := &message.Request{Method: "GET", Path: "/api/1234/x"}
		req.Header.Add("tenant", "1234")
		left := 0
		for _, list := range newRuleIndex(make([]rule, count), all).candidates(nil, req) {
			left += len(list)
		}
		if left == 0 || left > 2*fewRules {
			t.Errorf("%s: %d of %d rules are left to try, want a few", name, left, count)
		}
	}
}
