package stats

import (
	"slices"
	"strconv"
	"testing"
)

func TestHeldStatisticsLastAsLongAsTheirHolders(t *testing.T) {
	var store Store
	store.Root().Counter("kept")
	cluster := store.Root().Sub("cluster").Labelled("envoy_cluster_name", "a")

	old, releaseOld := cluster.Hold()
	old.StatusCodes("rq").Count(200)
	successor, releaseSuccessor := cluster.Hold()
	releaseOld()
	if got := successor.Counter("rq_200").Value(); got != 1 {
		t.Errorf("the successor starts at %d, want 1", got)
	}

	releaseSuccessor()
	successor.Counter("late").Inc()
	if got := store.Counters(); len(got) != 1 || got[0].Name != "kept" {
		t.Errorf("counters = %v, want only the one that was never held", got)
	}
}

func TestTextReadoutsAreHeldAndDropped(t *testing.T) {
	var store Store
	scope, release := store.Root().Sub("lds").Hold()
	if text := scope.Text("version_text"); text.Used() || text.Value() != "" {
		t.Errorf("a new readout is used, or holds %q", text.Value())
	}
	scope.Text("version_text").Set("7")
	if got := store.Texts(); len(got) != 1 || got[0].Name != "lds.version_text" || got[0].Stat.Value() != "7" {
		t.Errorf("texts = %v, want lds.version_text at 7", got)
	}
	release()
	if got := store.Texts(); len(got) != 0 {
		t.Errorf("texts = %v after the release, want none", got)
	}
}

func TestANameIsOneStatisticHoweverItIsReached(t *testing.T) {
	var store Store
	loose := store.Root().Sub("cluster").Labelled("envoy_cluster_name", "a")
	early := loose.Counter("early")
	held, release := loose.Hold()
	defer release()
	shelved, dotted := held.Sub("ssl").Counter("handshake"), held.Counter("ssl.fail")
	for name, pair := range map[string][2]*Counter{
		"made before the hold": {early, held.Counter("early")},
		"by its whole name":    {shelved, store.Root().Counter("cluster.a.ssl.handshake")},
		"with a dot":           {shelved, held.Counter("ssl.handshake")},
		"without its dot":      {dotted, held.Sub("ssl").Counter("fail")},
		"as a status":          {held.Counter("rq_2xx"), held.StatusClasses("rq")[1]},
	} {
		if pair[0] != pair[1] {
			t.Errorf("%s: there are two counters", name)
		}
	}
	shelved.Add(3)
	if got, _ := store.Value("cluster.a.ssl.handshake"); got != 3 {
		t.Errorf("the value is %d, want 3", got)
	}
	listed := store.Counters()
	last := listed[len(listed)-1]
	if len(listed) != 8 || last.Name != "cluster.a.ssl.handshake" || last.Family != "cluster.ssl.handshake" || len(last.Labels) != 1 || last.Stat != shelved {
		t.Errorf("counters = %v, want 8 that end with the handshakes", listed)
	}
}

func TestAHeldScopeTakesAnyNumberOfStatistics(t *testing.T) {
	var store Store
	held, release := store.Root().Sub("many").Hold()
	for range 2 {
		for i := range 2 * maxShelf {
			held.Counter(strconv.Itoa(i)).Inc()
		}
	}
	listed := store.Counters()
	if len(listed) != 2*maxShelf || slices.ContainsFunc(listed, func(e Entry[Counter]) bool { return e.Stat.Value() != 2 }) {
		t.Errorf("%d counters are listed, want %d that have each counted twice", len(listed), 2*maxShelf)
	}
	if release(); len(store.Counters()) != 0 {
		t.Errorf("counters = %v after the release, want none", store.Counters())
	}
}

func TestNamesBeyondTheVocabularyStillCount(t *testing.T) {
	var store Store
	const names = maxWords + 10
	for i := range names {
		held, _ := store.Root().Sub("s" + strconv.Itoa(i)).Hold()
		held.Counter("a:" + strconv.Itoa(i)).Inc()
		held.Counter("a_" + strconv.Itoa(i)).Inc()
	}
	listed := store.Counters()
	if len(listed) != names || slices.ContainsFunc(listed, func(e Entry[Counter]) bool { return e.Stat.Value() != 2 }) {
		t.Errorf("%d counters are listed, want %d that have each counted twice", len(listed), names)
	}
	if got := len(store.counters.vocabulary.words); got != maxWords {
		t.Errorf("the vocabulary has %d words, want %d", got, maxWords)
	}
}

func TestListingAllocatesByTheShelf(t *testing.T) {
	var store Store
	held, release := store.Root().Sub("many").Hold()
	defer release()
	for i := range maxShelf {
		held.Counter(strconv.Itoa(i))
	}
	if got := testing.AllocsPerRun(10, func() { store.Counters() }); got > 10 {
		t.Errorf("listing %d counters takes %v allocations, want at most 10", maxShelf, got)
	}
}
