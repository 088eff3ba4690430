package footprint

import (
	"os"
	"runtime/debug"
)

// Initialising the other packages allocates just enough to start a collection, which frees
// little and takes a tenth of the time to ready. So the headroom cannot wait for [Manage].
var _ = func() (previous int) {
	if os.Getenv("GOGC") != "" {
		return 0
	}
	return debug.SetGCPercent(percentFor(0))
}()
