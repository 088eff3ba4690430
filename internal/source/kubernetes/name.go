package kubernetes

import "strings"

const (
	secretScheme, configMapScheme = "kubernetes://", "configmap://"
	// bundleSuffix makes the name of a Secret that of its CA bundle.
	bundleSuffix = "-cacert"
)

// Name is one of Istio's names for a certificate or a CA bundle.
type Name struct {
	ConfigMap bool
	// Namespace is empty if the name gives none.
	Namespace string
	// Object lacks the suffix -cacert.
	Object string
	// Bundle is true for every ConfigMap, and for a Secret whose name has the suffix.
	Bundle bool
}

// ParseName reads kubernetes://[NAMESPACE/]NAME[-cacert] or configmap://NAMESPACE/NAME[-cacert].
// It accepts only what Kubernetes could have named so, and nothing that means more in a URL.
func ParseName(text string) (Name, bool) {
	path, isSecret := strings.CutPrefix(text, secretScheme)
	if !isSecret {
		var ok bool
		if path, ok = strings.CutPrefix(text, configMapScheme); !ok || !strings.Contains(path, "/") {
			return Name{}, false
		}
	}
	namespace, written, ok := splitName(path)
	object, suffixed := strings.CutSuffix(written, bundleSuffix)
	if !ok || !isSubdomain(object) {
		return Name{}, false
	}
	return Name{ConfigMap: !isSecret, Namespace: namespace, Object: object, Bundle: suffixed || !isSecret}, true
}

// Canonical returns the one spelling that all names of the same thing share. A name without a
// namespace is put in defaultNamespace. ParseName reads the result back, if that is a namespace's name.
func (n Name) Canonical(defaultNamespace string) string {
	if n.Namespace == "" {
		n.Namespace = defaultNamespace
	}
	scheme, suffixed := secretScheme, n.Bundle
	if n.ConfigMap {
		// The suffix says nothing here, except to keep one that is part of the object's name.
		scheme, suffixed = configMapScheme, strings.HasSuffix(n.Object, bundleSuffix)
	}
	text := scheme + n.Namespace + "/" + n.Object
	if suffixed {
		text += bundleSuffix
	}
	return text
}

// splitName reads NAME or NAMESPACE/NAME.
func splitName(text string) (namespace, name string, ok bool) {
	namespace, name, qualified := strings.Cut(text, "/")
	if !qualified {
		return "", text, isSubdomain(text)
	}
	return namespace, name, isNamespace(namespace) && isSubdomain(name)
}

// isNamespace reports whether a namespace could have this name.
func isNamespace(name string) bool { return len(name) <= 63 && isLabel(name) }

func isSubdomain(name string) bool {
	for label := range strings.SplitSeq(name, ".") {
		if !isLabel(label) {
			return false
		}
	}
	return len(name) <= 253
}

func isLabel(label string) bool {
	return label != "" && label[0] != '-' && label[len(label)-1] != '-' &&
		strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}
