package extension

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

func TestErrorsAreBriefAndNotesGoWithTheirResource(t *testing.T) {
	checker, err := support.NewChecker(support.CoreTables())
	if err != nil {
		t.Fatal(err)
	}
	services := &Services{Env: compile.Env{Log: slog.New(slog.DiscardHandler)}, Checker: checker}
	admit := func(report func(route Context)) (*compile.Resource, error) {
		return services.Admit("table", "a", &corev3.Locality{}, func(ctx Context) {
			for i := range 10000 {
				report(ctx.Field("routes").Index(i))
			}
		})
	}

	_, err = admit(func(route Context) {
		route.Fail("it is wrong", "mend it")
		route.Field("match").Fail("so this is too", "mend that")
	})
	if lines := strings.Split(fmt.Sprint(err), "\n"); len(lines) != maxProblems+1 || lines[1] != `table "a": routes[1]: it is wrong; mend it` {
		t.Errorf("error = %v", err)
	}

	resource, err := admit(func(route Context) { route.Harmless("nothing reads it") })
	if notes := services.Notes.List(); err != nil || len(notes) != 10000 {
		t.Fatalf("%d notes, %v", len(notes), err)
	}
	if resource.Release(); len(services.Notes.List()) > 0 {
		t.Error("the notes outlive their resource")
	}
}
