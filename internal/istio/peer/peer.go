// Package peer describes the workloads at the ends of a connection, as Istio's telemetry names them.
// A peer may have described itself, so nothing here may decide who gets in.
package peer

import (
	"iter"
	"strings"
)

const (
	// maxValue is a little more than Kubernetes allows a name or a label's key.
	maxValue = 320
	// labelMark starts the name of a label in a peer's text.
	labelMark = "labels[]"
)

// Peer is one workload. What is not known is empty. Peers can be compared with ==.
type Peer struct {
	// Type is pod, deployment, job or cronjob.
	Type string
	// Workload names the owner of the pod, and Name the pod.
	Workload, Name     string
	Cluster, Namespace string
	// Service and Revision are the canonical name and revision.
	Service, Revision string
	App, Version      string
	// Identity is a SPIFFE ID.
	Identity     string
	Region, Zone string
	// labels is the part of the text that holds the additional labels.
	labels string
}

// fieldNames are Istio's, in the order of a peer's text.
func fieldNames() [12]string {
	return [...]string{"type", "workload", "name", "cluster", "namespace", "service", "revision", "app", "version", "identity", "region", "availability_zone"}
}

func (p *Peer) field(name string) *string {
	switch name {
	case "type":
		return &p.Type
	case "workload":
		return &p.Workload
	case "name":
		return &p.Name
	case "cluster":
		return &p.Cluster
	case "namespace":
		return &p.Namespace
	case "service":
		return &p.Service
	case "revision":
		return &p.Revision
	case "app":
		return &p.App
	case "version":
		return &p.Version
	case "identity":
		return &p.Identity
	case "region":
		return &p.Region
	case "availability_zone":
		return &p.Zone
	}
	return nil
}

// Field returns a field by Istio's name for it, and false if there is no such name.
func (p *Peer) Field(name string) (string, bool) {
	if field := p.field(name); field != nil {
		return *field, true
	}
	return "", false
}

// Fields yields the fields that are known, by Istio's names.
func (p *Peer) Fields() iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for _, name := range fieldNames() {
			if value := *p.field(name); value != "" && !yield(name, value) {
				return
			}
		}
	}
}

// Labels yields those that a filter's additional_labels asked for.
func (p *Peer) Labels() iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for pair := range strings.SplitSeq(p.labels, ",") {
			if name, value, ok := strings.Cut(strings.TrimPrefix(pair, labelMark), "="); ok && !yield(name, value) {
				return
			}
		}
	}
}

func (p *Peer) addLabel(name, value string) {
	if !isPlain(name) || !isPlain(value) || strings.Contains(name, "=") {
		return
	}
	if p.labels != "" {
		p.labels += ","
	}
	p.labels += labelMark + name + "=" + value
}

// Text is a peer as filter state holds it: name=value pairs with commas between them. It is of
// bounded length and has only visible ASCII. Equal peers have equal texts.
type Text string

// Text leaves out each value that no name in Kubernetes could be.
func (p *Peer) Text() Text {
	text := make([]byte, 0, 512)
	for name, value := range p.Fields() {
		if isPlain(value) {
			text = append(append(append(append(text, name...), '='), value...), ',')
		}
	}
	if text = append(text, p.labels...); p.labels == "" && len(text) > 0 {
		text = text[:len(text)-1]
	}
	return Text(text)
}

func isPlain(value string) bool {
	return len(value) <= maxValue && !strings.ContainsFunc(value, func(r rune) bool {
		return r <= ' ' || r > '~' || r == ',' || r == '"' || r == '\\'
	})
}

// Peer does not allocate.
func (t Text) Peer() (p Peer) {
	for rest := string(t); rest != ""; {
		if strings.HasPrefix(rest, labelMark) {
			p.labels = rest
			break
		}
		var pair string
		pair, rest, _ = strings.Cut(rest, ",")
		name, value, _ := strings.Cut(pair, "=")
		if field := p.field(name); field != nil {
			*field = value
		}
	}
	return p
}
