package e2e

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// soakPause follows each exchange of a flow, which keeps the whole soak well below one core.
const soakPause = 40 * time.Millisecond

// soakLoad is flows that each run one session after another.
type soakLoad struct {
	flows    []*soakFlow
	stopping atomic.Bool
	// abort ends the sessions that are under way, and closes the clients.
	abort   func()
	running sync.WaitGroup
}

type soakFlow struct {
	name, upstream string
	// session is one request, stream or tunnel. It calls exchanged for each answer that it has checked.
	session func(*soakFlow) error

	s         *soak
	ctx       context.Context
	random    *rand.Rand
	exchanges atomic.Int64
}

// errSoakInexcusable marks a failure that no outage explains.
var errSoakInexcusable = errors.New("inexcusable")

func soakInexcusable(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errSoakInexcusable, fmt.Sprintf(format, args...))
}

func (s *soak) startLoad() {
	ctx, cancel := context.WithCancel(context.Background())
	s.load.abort, s.load.flows = cancel, s.newClients(ctx).flows()
	s.load.stopping.Store(false)
	for _, f := range s.load.flows {
		f.s, f.ctx, f.random = s, ctx, rand.New(rand.NewPCG(s.random.Uint64(), 0))
		s.load.running.Go(f.run)
	}
}

// stopLoad lets each session end in good order.
func (s *soak) stopLoad() {
	s.load.stopping.Store(true)
	var stopped atomic.Bool
	go func() {
		s.load.running.Wait()
		stopped.Store(true)
	}()
	s.await("every session has ended", stopped.Load)
	s.load.abort()
}

// abandonLoad is for a soak that has failed, perhaps with a peer still frozen.
func (s *soak) abandonLoad() {
	s.load.stopping.Store(true)
	if s.load.abort != nil {
		s.load.abort()
	}
	s.load.running.Wait()
}

func (f *soakFlow) run() {
	for !f.s.load.stopping.Load() {
		began := time.Now()
		err := f.session(f)
		switch {
		case err == nil, f.ctx.Err() != nil:
			continue
		case !errors.Is(err, errSoakInexcusable) && f.s.outages.overlap(f.upstream, began):
			f.s.tally.add(soakExcused(f.upstream), 1)
		default:
			f.s.violate("%s failed after %v: %v", f.name, time.Since(began), err)
		}
		f.s.wantNoSecret("an error of "+f.name, err.Error())
		time.Sleep(soakPause)
	}
}

func soakExcused(upstream string) string { return "excused failures: " + upstream + " was dead" }

// exchanged counts one and pauses. It reports whether the session may go on.
func (f *soakFlow) exchanged(bytes int) bool {
	f.exchanges.Add(1)
	f.s.tally.add("exchanges: "+f.name, 1)
	f.s.tally.add("bytes sent, and compared when they came back", bytes)
	time.Sleep(soakPause/2 + time.Duration(f.random.Int64N(int64(soakPause))))
	return !f.s.load.stopping.Load()
}

// awaitProgress waits until each flow has had n more exchanges, but for those of the peers named.
// With an n of 2, none of their requests or handshakes is older than the call.
func (s *soak) awaitProgress(n int64, except ...string) {
	s.t.Helper()
	targets := make(map[*soakFlow]int64)
	for _, f := range s.load.flows {
		if !slices.Contains(except, f.upstream) {
			targets[f] = f.exchanges.Load() + n
		}
	}
	for f, target := range targets {
		s.await(f.name+" has moved on", func() bool { return f.exchanges.Load() >= target })
	}
}

// soakOutages knows when each peer was last dead: from just before SIGKILL until it listened again.
type soakOutages struct {
	mu sync.Mutex
	// ends has the zero time for a peer that is dead now.
	ends map[string]time.Time
}

func (o *soakOutages) begin(peer string) { o.set(peer, time.Time{}) }

func (o *soakOutages) end(peer string) { o.set(peer, time.Now()) }

func (o *soakOutages) set(peer string, end time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ends == nil {
		o.ends = make(map[string]time.Time)
	}
	o.ends[peer] = end
}

// overlap reports whether the peer has been dead at any moment since a time.
func (o *soakOutages) overlap(peer string, since time.Time) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	end, died := o.ends[peer]
	return died && (end.IsZero() || end.After(since))
}

// soakSighting is the generations of the credentials that the gateway presented.
type soakSighting struct {
	token, certificate int
	expiry             int64
}

const soakSightingFormat = "token=%d certificate=%d expiry=%d"

func (seen soakSighting) String() string {
	return fmt.Sprintf(soakSightingFormat, seen.token, seen.certificate, seen.expiry)
}

// soakSightings has the newest at each upstream. Those of soakEcho are the terminator's.
type soakSightings struct {
	mu     sync.Mutex
	newest map[string]soakSighting
}

func (l *soakSightings) at(upstream string) soakSighting {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.newest[upstream]
}

func (s *soak) note(upstream string, seen soakSighting) {
	l := &s.sightings
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.newest == nil {
		l.newest = make(map[string]soakSighting)
	}
	last := l.newest[upstream]
	if seen.expiry > last.expiry {
		s.tally.add("OAuth2 tokens seen at "+upstream, 1)
	}
	l.newest[upstream] = soakSighting{max(last.token, seen.token), max(last.certificate, seen.certificate), max(last.expiry, seen.expiry)}
}

// noteTunnel takes a line of an access log.
func (s *soak) noteTunnel(line string) {
	var seen soakSighting
	if _, err := fmt.Sscanf(line, soakAccessLine+"CONNECT CN=%d %d 200", &seen.certificate, &seen.token); err == nil {
		s.note(soakEcho, seen)
	}
}

// judgeHeaders takes those of a reply, and what its upstream had seen before the request began.
func (f *soakFlow) judgeHeaders(headers map[string][]string, before soakSighting) error {
	var seen soakSighting
	err := errors.New("there is none")
	for name, values := range headers {
		value := strings.Join(values, ",")
		f.s.wantNoSecret("a reply's header "+name, value)
		if strings.EqualFold(name, soakSightingHeader) {
			_, err = fmt.Sscanf(value, soakSightingFormat, &seen.token, &seen.certificate, &seen.expiry)
		}
	}
	if err != nil {
		return soakInexcusable("the header %s: %v", soakSightingHeader, err)
	}
	if seen.token < before.token || seen.certificate < before.certificate {
		return soakInexcusable("a replaced credential came back: %v after %v", seen, before)
	}
	f.s.note(f.upstream, seen)
	return nil
}
