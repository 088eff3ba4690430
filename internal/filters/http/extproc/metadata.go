package extproc

import (
	"maps"
	"slices"
	"sync"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// attributesKey is where a server finds the attributes, whatever the filter's name.
const attributesKey = "envoy.filters.http.ext_proc"

type attribute struct {
	name       string
	expression *cel.Expression
}

func compileAttributes(ctx extension.Context, names []string) (attributes []attribute) {
	for i, name := range names {
		attributes = append(attributes, attribute{name, cel.CompileText(ctx.Scope.Index(i), name, cel.Options{Node: ctx.Node})})
	}
	return attributes
}

// sharedMetadata stands between a request's dynamic metadata and the goroutines that may not touch it.
type sharedMetadata struct {
	// context goes with each message. It is replaced rather than changed.
	context *corev3.Metadata
	// unpublished is what the server has set, and the request does not have yet.
	unpublished []update
}

type update struct {
	namespace string
	fields    map[string]*structpb.Value
}

// gatherContext takes what the flow's messages say beside their part. resp is nil for a request.
func (f *flow) gatherContext(resp *message.Response) {
	info := f.req.Info
	var ofConn map[string]*structpb.Struct
	if info.Conn != nil {
		ofConn = info.Conn.Metadata
	}
	f.shared.context = callout.Metadata(f.forwarded, info.Metadata, ofConn)
	if len(f.forwardedOfCluster) > 0 {
		if ofCluster := callout.Metadata(f.forwardedOfCluster, f.clusterMetadata()); ofCluster.FilterMetadata != nil {
			maps.Copy(ofCluster.FilterMetadata, f.shared.context.FilterMetadata)
			f.shared.context = ofCluster
		}
	}
	wanted := f.filter.attributes[f.direction]
	if len(wanted) == 0 {
		return
	}
	f.attributes = &structpb.Struct{Fields: make(map[string]*structpb.Value, len(wanted))}
	callout.Show(f.req, func(shown format.Input) {
		for _, a := range wanted {
			if value, err := a.expression.Eval(cel.Input{Request: shown.Request, Response: resp}); err == nil {
				f.attributes.Fields[a.name] = value.Proto()
			}
		}
	})
}

func (s *session) clusterMetadata() map[string]*structpb.Struct {
	info := s.req.Info
	if info.Upstream.Cluster != "" {
		return info.Upstream.ClusterMetadata
	}
	if entry, ok := info.Route.(*route.Entry); ok {
		if cluster, ok := s.clusters.Get(entry.ClusterName(s.req)); ok {
			return cluster.Metadata()
		}
	}
	return nil
}

// accept keeps the namespaces that the server may set.
func (s *session) accept(namespaces map[string]*structpb.Value) {
	for name, value := range namespaces {
		if !slices.Contains(s.accepted, name) {
			continue
		}
		fields := value.GetStructValue().GetFields()
		s.shared.keep(update{name, fields})
		if slices.Contains(s.forwarded, name) {
			all, merged := map[string]*structpb.Struct{}, map[string]*structpb.Value{}
			maps.Copy(all, s.shared.context.GetFilterMetadata())
			maps.Copy(merged, all[name].GetFields())
			maps.Copy(merged, fields)
			all[name] = &structpb.Struct{Fields: merged}
			s.shared.context = &corev3.Metadata{FilterMetadata: all}
		}
	}
}

// keep merges updates of one namespace, so that a long stream does not pile them up.
func (m *sharedMetadata) keep(u update) {
	i := slices.IndexFunc(m.unpublished, func(other update) bool { return other.namespace == u.namespace })
	if i < 0 {
		i, m.unpublished = len(m.unpublished), append(m.unpublished, update{u.namespace, map[string]*structpb.Value{}})
	}
	maps.Copy(m.unpublished[i].fields, u.fields)
}

// publish gives the request what the server has set. Only the goroutine of the filter chain
// calls it, or the pump of an earlier filter's session, which is left to publish it.
func (s *session) publish() {
	if len(s.shared.unpublished) == 0 || s.released {
		return
	}
	if outer := s.readers.of(s.req.Info); outer != nil && outer != s {
		outer.mu.Lock()
		for _, u := range s.shared.unpublished {
			outer.shared.keep(u)
		}
		outer.mu.Unlock()
	} else {
		for _, u := range s.shared.unpublished {
			for key, value := range u.fields {
				s.req.Info.SetMetadata(u.namespace, key, value)
			}
		}
	}
	s.shared.unpublished = nil
}

// readers knows, for each request, the outermost session whose pump reads the response.
type readers struct{ byInfo sync.Map }

func (r *readers) add(s *session)    { r.byInfo.Store(s.req.Info, s) }
func (r *readers) remove(s *session) { r.byInfo.CompareAndDelete(s.req.Info, s) }

func (r *readers) of(info *message.Info) *session {
	found, _ := r.byInfo.Load(info)
	s, _ := found.(*session)
	return s
}
