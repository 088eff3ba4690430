package tasks

import (
	"testing"

	"github.com/sendling/sendling/internal/panics"
)

func TestAsideWaitsAndPassesOnAPanic(t *testing.T) {
	done := false
	if Aside(func() { done = true }); !done {
		t.Error("Aside returned before its work")
	}
	defer func() {
		if fault, _ := recover().(error); !panics.Is(fault) {
			t.Errorf("the caller recovered %v", fault)
		}
	}()
	Aside(func() { panic("broken") })
}
