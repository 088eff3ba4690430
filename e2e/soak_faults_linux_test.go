package e2e

import (
	"slices"
	"strings"
	"syscall"
	"time"
)

type soakHarm string

const (
	soakKill   soakHarm = "kill"
	soakFreeze soakHarm = "freeze"
)

type soakFault struct {
	harm   soakHarm
	victim string
}

// playRound does each harm to each victim, and makes each change, in episodes of one change and up to three faults.
func (s *soak) playRound() {
	var faults []soakFault
	for _, victim := range soakVictims {
		faults = append(faults, soakFault{soakKill, victim}, soakFault{soakFreeze, victim})
	}
	changes := s.changes()
	s.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	s.random.Shuffle(len(changes), func(i, j int) { changes[i], changes[j] = changes[j], changes[i] })

	episodes := make([][]soakFault, len(changes))
	for _, fault := range faults {
		for {
			const mostAtOnce = 3
			episode := &episodes[s.random.IntN(len(episodes))]
			if len(*episode) < mostAtOnce && !slices.ContainsFunc(*episode, func(other soakFault) bool { return other.victim == fault.victim }) {
				*episode = append(*episode, fault)
				break
			}
		}
	}
	for i, change := range changes {
		s.playEpisode(change, episodes[i])
	}
	s.round++
}

// playEpisode starts a change while the faults hold, and sees it through once they are healed.
func (s *soak) playEpisode(change soakChange, faults []soakFault) {
	var victims, story []string
	for _, fault := range faults {
		victims, story = append(victims, fault.victim), append(story, string(fault.harm)+" "+fault.victim)
	}
	s.t.Logf("%s round %d: %s", time.Now().Format("15:04:05.000"), s.round+1, strings.Join(append(story, change.name), ", "))

	var heals []func() (awaitRecovery func())
	for _, fault := range faults {
		heals = append(heals, s.inflict(fault))
		s.tally.add("faults: "+string(fault.harm)+" "+fault.victim, 1)
	}
	if len(faults) > 1 {
		s.tally.add("episodes with overlapping faults", 1)
	}
	finish := change.begin()
	exchanges := int64(3)
	if *soakDuration > 0 {
		exchanges += s.random.Int64N(50)
	}
	s.awaitProgress(exchanges, victims...)

	// The order of healing decides who comes back to find another still gone.
	var recoveries []func()
	for _, i := range s.random.Perm(len(heals)) {
		recoveries = append(recoveries, heals[i]())
	}
	for _, awaitRecovery := range recoveries {
		awaitRecovery()
	}
	s.awaitProgress(2)
	finish()
	s.tally.add("changes: "+change.name, 1)
	s.inspectAdminPorts()
}

func (s *soak) inflict(fault soakFault) (heal func() (awaitRecovery func())) {
	process := s.processes[fault.victim]
	if fault.harm == soakFreeze {
		process.freeze()
		return func() func() {
			process.signal(syscall.SIGCONT)
			return func() {}
		}
	}
	failures := s.tally.count(soakExcused(fault.victim))
	s.outages.begin(fault.victim)
	process.kill()
	if slices.Contains(soakUpstreams, fault.victim) {
		s.await("the load has missed "+fault.victim, func() bool { return s.tally.count(soakExcused(fault.victim)) > failures })
	}
	return func() func() {
		streams, restarted := s.plane.events.count(soakStreamEvent), time.Now()
		process.start()
		process.awaitReady()
		s.outages.end(fault.victim)
		return func() {
			switch fault.victim {
			case soakControlPlane:
				s.await("the gateway is back at the control plane", func() bool { return s.plane.events.count(soakStreamEvent) > streams })
			case soakTokenServer, soakIdentityProvider:
				s.await("a token that was issued since the restart is in use", func() bool {
					return s.sightings.at(soakGRPC).expiry > restarted.Add(soakTokenLife()).UnixMilli()
				})
			}
		}
	}
}
