package tasks

import (
	"strings"
	"testing"
)

func TestAsideWaitsAndPassesOnAPanic(t *testing.T) {
	done := false
	if Aside(func() { done = true }); !done {
		t.Error("Aside returned before its work")
	}
	defer func() {
		if text, _ := recover().(string); !strings.Contains(text, "broken") {
			t.Errorf("the caller recovered %q", text)
		}
	}()
	Aside(func() { panic("broken") })
}
