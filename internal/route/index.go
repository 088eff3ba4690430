package route

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/sendling/sendling/internal/message"
)

const (
	// fewRules are quicker to try in turn than to tell apart.
	fewRules = 4
	// maxStops bounds the nodes with rules on any way down the tree, so that a search needs no
	// memory but its stack. The last of them takes all the rules below it.
	maxStops = 12
)

// ruleIndex finds the first rule of a list that a request matches. It only leaves out rules
// that cannot match: each of the others is tried in full, in the order of the list.
//
// It is a radix tree of what the rules' paths start with, in lower case.
type ruleIndex struct {
	rules []rule
	// nodes starts with the root. initials has the first byte of each one's label.
	nodes    []indexNode
	initials []byte
}

// places are positions in the list of rules, ascending.
type places []int32

type indexNode struct {
	// label continues the labels of the nodes above.
	label string
	// The node's children are those from firstChild up to endChild.
	firstChild, endChild int32
	// own has the rules whose paths start with the labels so far, but for those in byHeader.
	own      places
	byHeader *headerIndex
}

// headerIndex tells rules apart by the value that they need one header to have.
type headerIndex struct {
	name    string
	byValue map[string]places
}

// first returns nil if no rule matches. x may be nil.
func (x *ruleIndex) first(req *message.Request) *rule {
	if x == nil {
		return nil
	}
	var onStack [2 * maxStops]places
	lists := x.candidates(onStack[:0], req)
	for len(lists) > 0 {
		least := 0
		for i := 1; i < len(lists); i++ {
			if lists[i][0] < lists[least][0] {
				least = i
			}
		}
		if rule := &x.rules[lists[least][0]]; rule.match.Matches(req) {
			return rule
		}
		if lists[least] = lists[least][1:]; len(lists[least]) == 0 {
			lists[least], lists = lists[len(lists)-1], lists[:len(lists)-1]
		}
	}
	return nil
}

// candidates appends the rules that req may match, as lists that are not empty.
func (x *ruleIndex) candidates(lists []places, req *message.Request) []places {
	rest := req.Path
	for node := &x.nodes[0]; hasPrefixFold(rest, node.label); {
		if len(node.own) > 0 {
			lists = append(lists, node.own)
		}
		if node.byHeader != nil {
			value, _ := req.Lookup(node.byHeader.name)
			if list := node.byHeader.byValue[value]; list != nil {
				lists = append(lists, list)
			}
		}
		if rest = rest[len(node.label):]; rest == "" {
			break
		}
		child := bytes.IndexByte(x.initials[node.firstChild:node.endChild], lowerByte(rest[0]))
		if child < 0 {
			break
		}
		node = &x.nodes[int(node.firstChild)+child]
	}
	return lists
}

// indexed is a rule while its index is built.
type indexed struct {
	clues
	place int32
}

// newRuleIndex takes the clues of each rule. It returns nil if there are no rules.
func newRuleIndex(rules []rule, all []clues) *ruleIndex {
	if len(rules) == 0 {
		return nil
	}
	items := make([]indexed, len(all))
	for i := range all {
		items[i] = indexed{all[i], int32(i)}
	}
	slices.SortFunc(items, func(a, b indexed) int { return cmp.Compare(a.pathStart, b.pathStart) })
	x := &ruleIndex{rules: rules, nodes: make([]indexNode, 1), initials: make([]byte, 1)}
	x.fill(0, items, 0, maxStops)
	return x
}

// fill makes a node of items, which are sorted by their paths and agree in the first depth bytes.
func (x *ruleIndex) fill(at int32, items []indexed, depth, stopsLeft int) {
	lowest, highest := items[0].pathStart, items[len(items)-1].pathStart
	end := depth
	for end < len(lowest) && lowest[end] == highest[end] {
		end++
	}
	own := slices.IndexFunc(items, func(item indexed) bool { return len(item.pathStart) > end })
	if own < 0 || len(items) <= fewRules || own > 0 && stopsLeft == 1 {
		own = len(items)
	}
	if own > 0 {
		stopsLeft--
	}

	node := indexNode{label: lowest[depth:end], firstChild: int32(len(x.nodes))}
	node.own, node.byHeader = splitByHeader(items[:own])
	var children [][]indexed
	for rest := items[own:]; len(rest) > 0; {
		initial, size := rest[0].pathStart[end], 1
		for size < len(rest) && rest[size].pathStart[end] == initial {
			size++
		}
		children, rest = append(children, rest[:size]), rest[size:]
		x.nodes, x.initials = append(x.nodes, indexNode{}), append(x.initials, initial)
	}
	node.endChild = int32(len(x.nodes))
	x.nodes[at] = node
	for i, child := range children {
		x.fill(node.firstChild+int32(i), child, end, stopsLeft)
	}
}

// splitByHeader puts items in the order of their list, and indexes those that a header tells apart.
func splitByHeader(items []indexed) (others places, index *headerIndex) {
	slices.SortFunc(items, func(a, b indexed) int { return cmp.Compare(a.place, b.place) })
	name := tellingHeader(items)
	if name != "" {
		index = &headerIndex{name: name, byValue: make(map[string]places)}
	}
	for _, item := range items {
		if i := slices.IndexFunc(item.headers, func(h exactHeader) bool { return h.name == name }); i >= 0 && index != nil {
			value := item.headers[i].value
			index.byValue[value] = append(index.byValue[value], item.place)
		} else {
			others = append(others, item.place)
		}
	}
	return others, index
}

// tellingHeader returns the header of which items ask for the most different values, or "" if it is not worth a look.
func tellingHeader(items []indexed) (best string) {
	if len(items) <= fewRules {
		return ""
	}
	seen, values, most := make(map[exactHeader]bool), make(map[string]int), 0
	for _, item := range items {
		for _, header := range item.headers {
			if seen[header] {
				continue
			}
			seen[header] = true
			if values[header.name]++; values[header.name] > most {
				best, most = header.name, values[header.name]
			}
		}
	}
	return best
}
