package balancer

import (
	"math"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// fallbackListKey is the criterion that holds further criteria to try in turn.
const fallbackListKey = "fallback_list"

// subsets are a cluster's members, grouped by their labels.
type subsets[H Host] struct {
	*subsetSettings
	byName map[string]*Balancer[H]
	// standard is the default subset.
	all, standard *Balancer[H]
	// duplicates counts the hosts that single_host_per_subset left out.
	duplicates int64
}

func newSubsets[H Host](opts Options, members []Member[H]) *subsets[H] {
	s := &subsets[H]{subsetSettings: opts.subsets, byName: make(map[string]*Balancer[H])}
	opts.subsets, opts.ByLocality = nil, opts.ByLocality && s.byLocality
	wholeSizes := localitySizes(members)
	over := func(part []Member[H]) *Balancer[H] {
		if s.scaleLocalities {
			sizes := localitySizes(part)
			for i := range part {
				m := &part[i]
				m.LocalityWeight = uint32(math.Round(float64(m.LocalityWeight) * sizes[m.site()] / wholeSizes[m.site()]))
			}
		}
		return New(opts, part)
	}

	s.all = New(opts, members)
	s.standard = over(slices.DeleteFunc(slices.Clone(members), func(m Member[H]) bool { return !s.inDefault(m.Labels) }))
	for _, selector := range s.selectors {
		groups := make(map[string][]Member[H])
		for _, m := range members {
			for _, name := range s.namesFor(selector.keys, m.Labels) {
				groups[name] = append(groups[name], m)
			}
		}
		for name, group := range groups {
			if selector.single {
				s.duplicates += int64(len(group) - 1)
				// There is no other to turn to, so its health does not count.
				group = []Member[H]{{Host: group[0].Host, Address: group[0].Address, Weight: 1}}
				s.byName[name] = New(DefaultOptions(), group)
				continue
			}
			s.byName[name] = over(group)
		}
	}
	return s
}

// site is one locality of one priority level.
type site struct {
	priority uint32
	locality Locality
}

func (m *Member[H]) site() site { return site{m.Priority, m.Locality} }

func localitySizes[H Host](members []Member[H]) map[site]float64 {
	sizes := make(map[site]float64)
	for i := range members {
		sizes[members[i].site()]++
	}
	return sizes
}

// alternatives returns the values that a host's label stands for.
func (s *subsetSettings) alternatives(label *structpb.Value) []*structpb.Value {
	switch {
	case label == nil:
		return nil
	case s.listAsAny && label.GetListValue() != nil:
		return label.GetListValue().GetValues()
	}
	return []*structpb.Value{label}
}

// namesFor returns the subsets with these keys that a host belongs to.
func (s *subsetSettings) namesFor(keys []string, labels *structpb.Struct) []string {
	names := []string{""}
	for _, key := range keys {
		var longer []string
		for _, value := range s.alternatives(labels.GetFields()[key]) {
			for _, name := range names {
				longer = append(longer, string(criteria{{key, value}}.appendName([]byte(name))))
			}
		}
		names = longer
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *subsetSettings) inDefault(labels *structpb.Struct) bool {
	for key, want := range s.defaults.GetFields() {
		if !slices.ContainsFunc(s.alternatives(labels.GetFields()[key]), func(v *structpb.Value) bool { return proto.Equal(v, want) }) {
			return false
		}
	}
	return true
}

func (s *subsets[H]) pick(r *Request) (host H, panicking, ok bool) {
	wanted := make(criteria, 0, 8)
	for _, layer := range r.Criteria {
		wanted = wanted.overlaid(layer)
	}
	if !s.fallbackList {
		return s.pickAmong(wanted, r)
	}
	i := slices.IndexFunc(wanted, func(one criterion) bool { return one.key == fallbackListKey })
	if i < 0 {
		return s.pickAmong(wanted, r)
	}
	variants := wanted[i].value.GetListValue().GetValues()
	if wanted = slices.Delete(wanted, i, i+1); len(variants) == 0 {
		return s.pickAmong(wanted, r)
	}
	for _, variant := range variants {
		if host, panicking, ok = s.pickAmong(append(criteria(nil), wanted...).overlaid(variant.GetStructValue()), r); ok {
			break
		}
	}
	return host, panicking, ok
}

func (s *subsets[H]) pickAmong(wanted criteria, r *Request) (host H, panicking, ok bool) {
	if s.redundantKeys {
		for _, selector := range s.selectors {
			if fewer := wanted.narrowed(selector.keys); len(fewer) == len(selector.keys) {
				wanted = fewer
				break
			}
		}
	}
	if subset := s.byName[string(wanted.appendName(make([]byte, 0, 128)))]; subset != nil {
		s.selected.Inc()
		return subset.PickFor(r)
	}
	for _, selector := range s.selectors {
		switch {
		case selector.fallback == asTheCluster || !wanted.hasJust(selector.keys):
		case selector.fallback == toFewerKeys:
			return s.pickAmong(wanted.narrowed(selector.fewerKeys), r)
		default:
			return s.fallBack(selector.fallback, r)
		}
	}
	if host, panicking, ok = s.fallBack(s.fallback, r); ok {
		s.fellBack.Inc()
	} else if s.panicToAll && s.fallback != toNone {
		if host, panicking, ok = s.all.PickFor(r); ok {
			s.panicked.Inc()
		}
	}
	return host, panicking, ok
}

func (s *subsets[H]) fallBack(to fallback, r *Request) (host H, panicking, ok bool) {
	switch to {
	case toAll:
		return s.all.PickFor(r)
	case toDefault:
		return s.standard.PickFor(r)
	}
	return host, false, false
}

// ShowSubsets writes the statistics of a balancer that takes over from previous, which may be nil.
func (b *Balancer[H]) ShowSubsets(previous *Balancer[H]) {
	s := b.subsets
	if s == nil {
		return
	}
	var before map[string]*Balancer[H]
	if previous != nil && previous.subsets != nil {
		before = previous.subsets.byName
	}
	kept := 0
	for name := range s.byName {
		if before[name] != nil {
			kept++
		}
	}
	s.created.Add(uint64(len(s.byName) - kept))
	s.removed.Add(uint64(len(before) - kept))
	s.active.Set(int64(len(s.byName)))
	s.duplicated.Set(s.duplicates)
}
