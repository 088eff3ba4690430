package compression

import (
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/message"
)

// offersKey is the filter state in which the compressors that a request passed list themselves.
const offersKey = "sendling.compressors"

// compressors finds a proxy's filters by their ids, so that those of one chain can agree on a coding.
type compressors struct {
	last atomic.Uint64
	byID sync.Map
}

func (c *compressors) add(f *compressor) (remove func()) {
	f.id = strconv.FormatUint(c.last.Add(1), 10)
	c.byID.Store(f.id, f)
	return func() { c.byID.Delete(f.id) }
}

func (f *compressor) offer(info *message.Info) {
	ids, _ := info.State.Lookup(offersKey)
	info.State = info.State.With(message.StateEntry{Key: offersKey, Value: ids + " " + f.id})
}

type offer struct {
	coding      string
	chooseFirst bool
}

// offers lists, in the chain's order, the codings that resp could be given.
func (c *compressors) offers(req *message.Request, resp *message.Response) (offers []offer) {
	ids, _ := req.Info.State.Lookup(offersKey)
	for id := range strings.FieldsSeq(ids) {
		if found, ok := c.byID.Load(id); ok {
			if f := found.(*compressor).on(req); f.response.takesType(&resp.Header) {
				offers = append(offers, offer{f.library.coding, f.chooseFirst})
			}
		}
	}
	return offers
}

// reason is how Accept-Encoding led to a choice.
type reason uint8

const (
	nothingAcceptable reason = iota
	named
	identity
	wildcard
)

var reasonCounters = [...]string{
	nothingAcceptable: "header_not_valid", named: "header_compressor_used", identity: "header_identity", wildcard: "header_wildcard",
}

// choose takes the coding of the highest weight, and of equals the client's first unless an offer insists.
func choose(accepted string, offers []offer) (choice string, why reason) {
	var best float64
	unnamed := slices.Clone(offers)
	for member := range strings.SplitSeq(accepted, ",") {
		name, weight := weigh(member)
		isIt := func(o offer) bool { return o.coding == name }
		unnamed = slices.DeleteFunc(unnamed, isIt)
		at := slices.IndexFunc(offers, isIt)
		if known := at >= 0 || name == "identity" || name == "*"; known && (weight > best || weight == best && at >= 0 && offers[at].chooseFirst) {
			choice, best = name, weight
		}
	}
	switch {
	case best == 0, choice == "*" && len(unnamed) == 0:
		return "", nothingAcceptable
	case choice == "identity":
		return "", identity
	case choice == "*":
		return unnamed[0].coding, wildcard
	}
	return choice, named
}

// weigh gives no weight to a member whose q is not a number.
func weigh(member string) (name string, weight float64) {
	name, parameter, _ := strings.Cut(strings.ToLower(member), ";")
	weight = 1
	if key, value, _ := strings.Cut(parameter, "="); strings.TrimSpace(key) == "q" {
		weight, _ = strconv.ParseFloat(strings.TrimSpace(value), 64)
	}
	return strings.TrimSpace(name), weight
}
