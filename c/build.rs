//! Sets how programs link and load `libtierce.so`.

fn main() {
    // Nothing is ever removed from the interface, so the name needs no version.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libtierce.so");
    // The library's threads and its exit hook may outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
