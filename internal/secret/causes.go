package secret

import (
	"cmp"
	"fmt"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
)

// caSuffix is how istiod knows that a name stands for a CA bundle.
const caSuffix = "-cacert"

// istioNode is what istiod is told of this proxy. The fields of a proxy outside a mesh are empty.
type istioNode struct{ namespace, account, cluster string }

func istioNodeOf(node *corev3.Node) istioNode {
	fields := node.GetMetadata().GetFields()
	n := istioNode{fields["NAMESPACE"].GetStringValue(), fields["SERVICE_ACCOUNT"].GetStringValue(), fields["CLUSTER_ID"].GetStringValue()}
	if parts := strings.Split(node.GetId(), "~"); n.namespace == "" && len(parts) == 4 {
		n.namespace, _, _ = strings.Cut(parts[3], ".")
	}
	return n
}

// likelyCauses says why istiod or its agent would leave out a secret, which neither says
// itself. It has nothing for a name that is not one of Istio's.
func likelyCauses(node *corev3.Node, name string, isBundle bool) []string {
	n := istioNodeOf(node)
	scheme, reference, _ := strings.Cut(name, ":")
	switch scheme {
	case "kubernetes", "kubernetes-gateway", "configmap":
		if reference, ok := strings.CutPrefix(reference, "//"); ok {
			return append(n.istiodCauses(scheme, reference, isBundle), n.clusterCause())
		}
	case "invalid":
		return []string{"istiod found the reference invalid, and the status of the Gateway or the BackendTLSPolicy says why"}
	case "file-cert", "file-root":
		files := strings.ReplaceAll(reference, "~", " or ")
		if name == "file-root:system" {
			files = "the system's CA bundle"
		}
		return []string{files + " is missing or unreadable in the proxy's container"}
	case "default", "ROOTCA":
		if n.namespace != "" {
			return []string{"the agent has no certificate yet, since it cannot reach istiod's CA or its token is refused, as its log would show"}
		}
	}
	return nil
}

func (n istioNode) istiodCauses(scheme, reference string, isBundle bool) (causes []string) {
	namespace, object, qualified := strings.Cut(reference, "/")
	if !qualified {
		namespace, object = n.namespace, reference
	}
	place := "the proxy's namespace"
	if namespace != "" {
		place = fmt.Sprintf("namespace %q", namespace)
	}
	base, asksForCA := strings.CutSuffix(object, caSuffix)
	switch {
	case scheme == "configmap":
		return []string{fmt.Sprintf("%s has no ConfigMap %q with the key ca.crt or cacert", place, base)}
	case isBundle && !asksForCA:
		causes = append(causes, fmt.Sprintf("istiod serves a CA bundle only under a name that ends in %s, so refer to %q", caSuffix, object+caSuffix))
	case isBundle:
		causes = append(causes, fmt.Sprintf("%s has no Secret %q or %q with the key ca.crt or cacert", place, object, base))
	case asksForCA:
		causes = append(causes, "istiod takes a name that ends in "+caSuffix+" for a CA bundle, so rename the Secret")
	default:
		causes = append(causes, fmt.Sprintf("%s has no Secret %q with the keys tls.crt and tls.key, or cert and key", place, object))
	}
	switch {
	case scheme == "kubernetes-gateway":
		causes = append(causes, "no Gateway of this proxy refers to the Secret, or one in another namespace lacks a ReferenceGrant")
	case n.namespace != "" && namespace != n.namespace:
		causes = append(causes, fmt.Sprintf("istiod serves only Secrets in the proxy's own namespace, %q", n.namespace))
	case !asksForCA:
		account := "the proxy's service account"
		if n.account != "" {
			account = fmt.Sprintf("service account %q", n.account)
		}
		causes = append(causes, fmt.Sprintf("%s may not list Secrets in %s (istiod remembers a refusal for a minute)", account, place))
	}
	return causes
}

func (n istioNode) clusterCause() string {
	if n.cluster == "" {
		return "the node's metadata has no CLUSTER_ID, without which istiod sends no secret (set ISTIO_META_CLUSTER_ID)"
	}
	return fmt.Sprintf("istiod knows no cluster by the node's CLUSTER_ID, %q", n.cluster)
}

// describeAbsence follows the obstacle of a secret that is overdue.
func describeAbsence(obstacle string, users, causes []string) string {
	const maxUsers = 5
	text := cmp.Or(obstacle, "it has not come")
	if len(users) > 0 {
		text += "; needed by " + strings.Join(users[:min(len(users), maxUsers)], ", ")
	}
	if len(users) > maxUsers {
		text += fmt.Sprintf(" and %d more", len(users)-maxUsers)
	}
	if len(causes) > 0 {
		text += "; likely causes: " + strings.Join(causes, "; or ")
	}
	return text
}
