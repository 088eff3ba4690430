// Package compiletest helps to test compilers.
package compiletest

import (
	"log/slog"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

// NewResource returns a resource that logs to t and is released with it.
func NewResource(t testing.TB) *compile.Resource {
	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug}))
	resource := compile.NewResource(compile.Env{Log: log, LookupEnv: os.LookupEnv}, "")
	t.Cleanup(resource.Release)
	return resource
}

// Parse fills msg from the protobuf text format, and returns it.
func Parse[Message proto.Message](t testing.TB, msg Message, text string) Message {
	t.Helper()
	if err := prototext.Unmarshal([]byte(text), msg); err != nil {
		t.Fatalf("parse %T: %v", msg, err)
	}
	return msg
}

// Start starts the resource, and ends the test if it has problems.
func Start(t testing.TB, resource *compile.Resource) {
	t.Helper()
	if problems := resource.Problems(); len(problems) > 0 {
		t.Fatalf("configuration was refused: %v", problems)
	}
	if err := resource.Start(); err != nil {
		t.Fatalf("start: %v", err)
	}
}

// WantProblem fails the test unless one of the resource's problems contains text.
func WantProblem(t testing.TB, resource *compile.Resource, text string) {
	t.Helper()
	for _, problem := range resource.Problems() {
		if strings.Contains(problem.Error(), text) {
			return
		}
	}
	t.Errorf("problems = %v, want one with %q", resource.Problems(), text)
}
