package jwtauthn

import (
	"fmt"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// DescribeRequirement says what the filter would ask of req.
func (f *filter) DescribeRequirement(req *message.Request) string {
	if f.bypassPreflight && isPreflight(req) {
		return "none for a CORS preflight"
	}
	onRoute := f.settingOf(req.Info.Route)
	required, refusal := f.requirementFor(req, onRoute)
	if refusal != nil {
		refusal.Close()
		return fmt.Sprintf("requirement %q, which is not defined", onRoute.requirementName)
	}
	return describe(required)
}

func describe(required requirement) string {
	join := func(members []requirement, word string) string {
		texts := make([]string, len(members))
		for i, member := range members {
			texts[i] = describe(member)
		}
		return "(" + strings.Join(texts, word) + ")"
	}
	switch r := required.(type) {
	case allOf:
		return join(r, " and ")
	case *anyOf:
		return join(r.members, " or ") + r.tolerance.describe()
	case *tokenCheck:
		if r.only == nil {
			return "a token of any provider" + r.tolerance.describe()
		}
		return fmt.Sprintf("a token of provider %q%s", r.only.name, r.tolerance.describe())
	}
	return "none required"
}

func (t tolerance) describe() string {
	return [...]string{"", ", which may be missing", ", which may be missing or bad"}[t]
}
