package route

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// headerEdits holds the levels that change anything, in the order in which they apply.
type headerEdits []headeredit.Edits

func (h headerEdits) apply(header *message.Header, in format.Input) {
	for i := range h {
		h[i].Apply(header, in)
	}
}

// compileEdits compiles the two fields of a level whose names start with side: "request" or "response".
func compileEdits(s compile.Scope, side string, add []*corev3.HeaderValueOption, remove []string) headerEdits {
	if len(add) == 0 && len(remove) == 0 {
		return nil
	}
	advice := headeredit.Advice{
		Reserved: "use the route's host_rewrite_literal, prefix_rewrite or regex_rewrite",
		Framing:  "use max_requests_per_connection to close connections, and upgrade_configs to allow upgrades",
	}
	var edits headeredit.Edits
	edits.Remove(s.Field(side+"_headers_to_remove"), remove, advice)
	at := s.Field(side + "_headers_to_add")
	if side == "response" {
		for i, option := range add {
			headeredit.RefuseEnvironment(at.Index(i).Field("header").Field("value"), option.GetHeader().GetValue(), "the client would see it")
		}
	}
	edits.Add(at, add, advice)
	return headerEdits{edits}
}
