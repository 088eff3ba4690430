package e2e

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// docs/reference/soak.md describes the soak.
var (
	soakDuration = flag.Duration("soak", 0, "how long TestSoak goes on starting rounds (default: one round)")
	soakSeed     = flag.Uint64("soak-seed", 1, "decides the order and the overlaps of TestSoak's faults")
)

func TestSoak(t *testing.T) {
	if role := os.Getenv(soakRoleVariable); role != "" {
		playSoakPeer(t, role)
		return
	}
	t.Parallel()
	s := startSoak(t)

	// Whatever a process sets up on its first request belongs to the baseline.
	s.startLoad()
	s.awaitProgress(5)
	s.stopLoad()
	baseline := s.measure(func(string, soakUsage) bool { return true })
	t.Logf("the baseline: %+v", baseline)

	began := time.Now()
	s.startLoad()
	for s.playRound(); time.Since(began) < *soakDuration; {
		s.playRound()
	}
	s.stopLoad()
	lasted := time.Since(began)

	final := s.measure(func(name string, least soakUsage) bool { return least.within(baseline[name]) })
	t.Logf("%d rounds in %v, with seed %d\n%s%s", s.round, lasted.Round(time.Second), *soakSeed, &s.tally, describeSoakUsage(baseline, final))
}

// soak is the processes, the load on them, and what has been seen so far.
type soak struct {
	t      *testing.T
	folder soakFolder
	// random belongs to the test's goroutine, so that a seed gives one order.
	random *rand.Rand
	round  int

	// addresses has those of the peers, which they keep across restarts.
	addresses map[string]string
	processes map[string]*soakProcess
	// gateway takes the load, and terminator ends its HBONE tunnels. Both last for the whole run.
	gateway, terminator soakProxy

	credentials soakCredentials
	plane       soakPlane
	load        soakLoad
	sightings   soakSightings
	outages     soakOutages
	tally       soakTally
	violations  atomic.Int64
}

func startSoak(t *testing.T) *soak {
	steady := must(net.Listen("tcp4", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = steady.Close() })
	go func() { _ = serveSoakEcho(steady) }()
	s := &soak{
		t: t, folder: soakFolder(filepath.Dir(socketPath(t))), random: rand.New(rand.NewPCG(*soakSeed, 0)),
		addresses: map[string]string{soakSteady: steady.Addr().String()}, processes: make(map[string]*soakProcess),
	}
	for _, name := range soakVictims {
		s.addresses[name] = reservedAddress(t)
	}
	s.createCredentials()
	s.startTokenServer()
	for _, name := range slices.Concat(soakUpstreams, []string{soakIdentityProvider}) {
		s.startPeer(name)
	}
	s.terminator = s.startProxy("terminator", s.terminatorBootstrap())
	s.publish(s.goodResources())
	s.startPeer(soakControlPlane)
	s.gateway = s.startProxy("gateway", s.gatewayBootstrap())
	for _, process := range s.processes {
		process.awaitReady()
	}
	t.Cleanup(s.abandonLoad)
	return s
}

// violate fails the soak, from any goroutine.
func (s *soak) violate(format string, args ...any) {
	const mostReported = 20
	if s.violations.Add(1) <= mostReported {
		s.t.Errorf(time.Now().Format("15:04:05.000 ")+format, args...)
	}
}

// await ends the soak at the first violation, while the logs still show its cause.
func (s *soak) await(what string, holds func() bool) {
	s.t.Helper()
	eventually(s.t, what, func() bool { return s.violations.Load() > 0 || holds() })
	if s.violations.Load() > 0 {
		s.t.FailNow()
	}
}

// soakTally counts things by name.
type soakTally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (c *soakTally) add(name string, n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = make(map[string]int)
	}
	c.counts[name] += n
}

func (c *soakTally) count(name string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts[name]
}

func (c *soakTally) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var lines strings.Builder
	for _, name := range slices.Sorted(maps.Keys(c.counts)) {
		fmt.Fprintf(&lines, "%-56s %12d\n", name, c.counts[name])
	}
	return lines.String()
}
