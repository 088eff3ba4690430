// Package proptest runs property tests on the same cases every time.
package proptest

import (
	"flag"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

// fixSeed leaves alone a seed that -rapid.seed gave.
var fixSeed = sync.OnceFunc(func() {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		_ = seed.Set("1")
	}
})

// Check is [rapid.Check] with a fixed seed, so that a failure belongs to the change that caused it.
func Check(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	fixSeed()
	rapid.Check(t, property)
}
