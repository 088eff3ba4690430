package admin

import (
	"bytes"
	"cmp"
	"context"
	"net/http"
	"runtime"
	"runtime/pprof"
	"strconv"
	"time"
)

// The paths are net/http/pprof's, so that go tool pprof takes them. That package would link html/template.
const (
	cpuProfilePath   = "/debug/pprof/profile"
	mutexProfilePath = "/debug/pprof/mutex"

	maxProfileSeconds = 300
	// mutexSampling is how many contended unlocks there are to one that is recorded.
	mutexSampling = 5
)

// serveProfile samples only while its client waits.
func serveProfile(ctx context.Context, w http.ResponseWriter, path string, q query) *refusal {
	if refused := q.allowOnly("seconds"); refused != nil {
		return refused
	}
	seconds, err := strconv.Atoi(cmp.Or(q["seconds"], "30"))
	if err != nil || seconds < 1 || seconds > maxProfileSeconds {
		return badRequest("seconds is %q; give a whole number from 1 to %d", q["seconds"], maxProfileSeconds)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Duration(seconds)*time.Second)
	defer cancel()

	sample := sampleCPU
	if path == mutexProfilePath {
		sample = sampleMutexes
	}
	var profile bytes.Buffer
	if !sample(ctx, &profile) {
		return &refusal{http.StatusConflict, "this profile is being taken already; ask again when that has ended"}
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	_, _ = profile.WriteTo(w)
	return nil
}

func sampleCPU(ctx context.Context, profile *bytes.Buffer) (wasFree bool) {
	if pprof.StartCPUProfile(profile) != nil {
		return false
	}
	<-ctx.Done()
	pprof.StopCPUProfile()
	return true
}

// sampleMutexes includes the samples of earlier calls, since the runtime never drops them.
func sampleMutexes(ctx context.Context, profile *bytes.Buffer) (wasFree bool) {
	if runtime.SetMutexProfileFraction(-1) != 0 {
		return false
	}
	runtime.SetMutexProfileFraction(mutexSampling)
	<-ctx.Done()
	_ = pprof.Lookup("mutex").WriteTo(profile, 0) // A buffer takes every write.
	runtime.SetMutexProfileFraction(0)
	return true
}
